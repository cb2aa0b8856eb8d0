"""Real processes, stopped at arbitrary moments and started again."""

import random
import signal
from signal import SIGINT, SIGKILL, SIGTERM, SIGUSR1

import pytest

from lightning_rl import RunRecord
from lightning_rl.errors import ConfigError
from lightning_rl.evaluation.jobs import Evaluator
from lightning_rl.runs import store
from lightning_rl.runs.checkpoint_io import read_checkpoint
from lightning_rl.runs.delivery import delivery_lock
from lightning_rl.runs.folder import RunFolder
from lightning_rl.runs.journal import read_curve
from tests.support import processes
from tests.support.helpers import fit, same_weights
from tests.support.processes import Process, signal_before, signal_in_round, signal_in_save
from tests.support.user_code import CARTPOLE, REPLAY, TINY_PPO, points

LOCAL = "--mlflow.enabled false --run_dir run"
RUN = RunFolder("run")
SCHEDULES = "--model.lr_schedule linear --model.clip_schedule linear --model.kl_target 0.01"
PPO_PACE = "--steps 1280 --checkpoint.every 64 --eval.every 320 --log.every 96"
REPLAY_PACE = "--steps 400 --checkpoint.every 20 --eval.every 100 --log.every 30"
SHORT = f"{CARTPOLE} --steps 256 --checkpoint.every 64 --eval.every 128"


def saved_step():
    return read_checkpoint(RUN.last)["env_steps"]


def assert_ends_as_if_left_alone(line):
    fit(line)
    reference = fit(line, "reference")
    assert RUN.read_summary()["status"] == "finished"
    assert same_weights(RUN, reference)
    assert points(RUN) == points(reference)
    assert read_checkpoint(RUN.best)["env_steps"] == read_checkpoint(reference.best)["env_steps"]


def assert_stopped(outcome, number):
    if number == SIGKILL:
        assert outcome.code == -SIGKILL, outcome.output
        return
    assert outcome.code == 128 + number, outcome.output
    summary = RUN.read_summary()
    assert (summary["status"], summary["env_steps"]) == ("interrupted", saved_step())
    assert "Traceback" not in outcome.output
    assert "--run_dir run" in outcome.output


@pytest.mark.heavy
@pytest.mark.parametrize(
    "line",
    [
        f"{TINY_PPO} {SCHEDULES} {PPO_PACE} --data.env LunarLander-v3",
        f"--model DQN {REPLAY} {REPLAY_PACE} --model.prioritized true --model.target_every 7 "
        "--data.env CartPole-v1",
        f"--model SAC {REPLAY} {REPLAY_PACE} --model.auto_reward_scale true --data.env Hopper-v5",
    ],
    ids=["ppo-box2d", "dqn-prioritised", "sac-mujoco"],
)
def test_a_run_stopped_again_and_again_ends_as_if_left_alone(line):
    rng = random.Random(line)
    stops = [(signal_in_save, SIGKILL, 2), (signal_in_save, rng.choice([SIGTERM, SIGINT]), 2)]
    for number in (SIGKILL, SIGKILL, SIGTERM, SIGUSR1, SIGINT):
        stops.append((signal_in_round, number, rng.randint(3, 5), rng.randrange(8000)))
    rng.shuffle(stops)
    for stop in stops:
        outcome = Process(f"{line} {LOCAL}", *stop).wait()
        assert_stopped(outcome, stop[1])
        assert "could not be restored" not in outcome.output
    assert saved_step() > 100  # So the replay was restored after wrapping.
    assert_ends_as_if_left_alone(line)


@pytest.mark.heavy
def test_subprocess_environments_resume_exactly_and_leave_no_process():
    line = f"{SHORT} --eval.episodes 1"
    for number in (SIGINT, SIGKILL):
        process = Process(f"{line} {LOCAL} --data.vectorization subprocess", signal_in_round, number, 3, 500)
        outcome = process.wait()
        assert not process.survivors()
        assert_stopped(outcome, number)
    assert_ends_as_if_left_alone(line)


@pytest.mark.heavy
def test_a_killed_run_goes_on_in_the_same_mlflow_run_with_no_repeated_points(tracking_uri):
    line = f"{SHORT} --run_dir run --checkpoint.every 96"
    client = store.open_client(tracking_uri)

    def the_run():
        (run,) = client.search_runs([store.experiment_id(client, store.DEFAULT_EXPERIMENT)])
        return run.info

    assert_stopped(Process(line, signal_in_round, SIGTERM, 2).wait(), SIGTERM)
    first = the_run()
    assert first.status == "KILLED"
    assert_stopped(Process(line, signal_in_round, SIGKILL, 4).wait(), SIGKILL)
    assert saved_step() < read_curve(RUN.metrics, "loss/value")[-1][0]
    assert Process(line).wait().code == 0
    with delivery_lock(RUN):
        assert (the_run().run_id, the_run().status) == (first.run_id, "FINISHED")
    assert RUN.read_summary()["mlflow_run_id"] == first.run_id
    reference = fit(SHORT, "reference")
    for metric in ("eval/return", "loss/value", "train/return"):
        history = sorted((p.step, p.value) for p in client.get_metric_history(first.run_id, metric))
        assert history == read_curve(reference.metrics, metric)


@pytest.mark.parametrize("number", [SIGTERM, SIGUSR1], ids=lambda number: number.name)
def test_a_signal_during_the_first_evaluation_is_not_lost(number):
    outcome = Process(f"{SHORT} {LOCAL}", signal_before, Evaluator, "finish", 1, number).wait()
    assert_stopped(outcome, number)
    assert saved_step() == 0


def test_a_second_ctrl_c_stops_at_once_and_keeps_the_last_checkpoint():
    outcome = Process(f"{SHORT} {LOCAL}", signal_before, Evaluator, "finish", 2, SIGINT, SIGINT).wait()
    assert outcome.code > 0
    assert "Traceback" not in outcome.output
    assert (RUN.read_summary()["status"], saved_step()) == ("interrupted", 64)


def test_a_kill_after_the_last_checkpoint_costs_only_a_restart():
    assert_stopped(
        Process(f"{SHORT} {LOCAL}", signal_before, RunRecord, "teardown", 1, SIGKILL).wait(), SIGKILL
    )
    assert not RUN.summary.exists()
    assert fit(SHORT).read_summary()["status"] == "finished"


@pytest.mark.parametrize(("limit", "cadence"), [(12_000, "--log.every 0"), (3000, "--checkpoint.every 0")])
def test_a_full_disk_stops_the_run_and_leaves_it_resumable(limit, cadence):
    line = f"{SHORT} {cadence}"
    outcome = Process(f"{line} {LOCAL}", processes.fill_disk_in_round, 3, limit).wait()
    assert outcome.code == 1
    assert "Error: Cannot write" in outcome.output
    assert "File too large" in outcome.output
    assert "Traceback" not in outcome.output
    assert saved_step() == (64 if "log" in cadence else 0)
    assert not list(RUN.path.rglob("*.partial"))
    assert_ends_as_if_left_alone(line)


def test_a_second_process_on_a_live_folder_is_refused():
    ours, theirs = processes.CONTEXT.Pipe()
    first = Process(f"{SHORT} {LOCAL}", processes.pause_in_round, 3, theirs)
    assert ours.poll(processes.PATIENCE)
    second = Process(f"{SHORT} {LOCAL}").wait()
    ours.send("go on")
    assert first.wait().code == 0
    assert second.code == 2
    assert second.output.startswith("Error: Another process is training in run.")
    assert RUN.read_summary()["status"] == "finished"


def test_signal_handlers_are_put_back():
    before = [signal.getsignal(number) for number in (SIGINT, SIGTERM, SIGUSR1)]
    fit(f"{CARTPOLE} --steps 32")
    RUN.last.unlink()
    with pytest.raises(ConfigError, match="holds a run"):
        fit(f"{CARTPOLE} --steps 32")
    assert [signal.getsignal(number) for number in (SIGINT, SIGTERM, SIGUSR1)] == before
