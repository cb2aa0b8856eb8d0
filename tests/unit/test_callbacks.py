"""When the callbacks act, and what they report."""

import io
import re
import sys
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

from lightning_rl import PPO, Checkpoints, Evaluation, Progress, RunRecord, SolvedAt, Threads, TrainingMetrics
from lightning_rl.callbacks import progress
from lightning_rl.core import clock
from lightning_rl.errors import ConfigError
from lightning_rl.evaluation import jobs
from lightning_rl.runs.checkpoint_io import read_checkpoint
from lightning_rl.runs.folder import RunFolder
from lightning_rl.runs.journal import read_curve
from tests.support.helpers import fit, same_weights, train
from tests.support.user_code import REPLAY, Noisy, Scripted, StopAt, Watch

RUN = RunFolder("run")


def run(*callbacks, steps=80, env=Scripted, folder="run", **options):
    """Rounds of 8 steps, in each of which two episodes end with a return of 1."""
    model = PPO(hidden=[4], epochs=1)
    trainer = {"default_root_dir": folder} | options.pop("trainer", {})
    train(
        model, env, steps, [RunRecord(), *callbacks], trainer=trainer, num_envs=2, rollout_steps=4, **options
    )
    return model


def steps_of(metric):
    return [step for step, _ in read_curve(RUN.metrics, metric)]


def saved_step(path):
    return read_checkpoint(path)["env_steps"]


@pytest.fixture
def scores(monkeypatch):
    """The returns that the next evaluations will find."""
    queue, play = [], jobs.play_tasks

    def scripted(*args, **kwargs):
        with monkeypatch.context() as patch:
            patch.setattr(Scripted, "pay", queue.pop(0))
            return play(*args, **kwargs)

    monkeypatch.setattr(jobs, "play_tasks", scripted)
    return queue


def test_cadences_fire_on_crossing_a_multiple_and_at_the_ends():
    on_disk = Watch(lambda _: saved_step(RUN.last))
    run(Evaluation(every=30, episodes=1), TrainingMetrics(every=18), on_disk, Checkpoints(every=25))
    assert steps_of("eval/return") == [0, 32, 64, 80]
    assert steps_of("train/return") == [24, 40, 56, 72, 80]
    assert sorted(set(on_disk.seen.values())) == [0, 32, 56]
    assert saved_step(RUN.last) == 80


def test_a_clock_cadence_does_not_catch_up(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(clock, "time", SimpleNamespace(monotonic=lambda: now[0], perf_counter=lambda: now[0]))

    def tick(model):
        now[0] += 100 if model.clock.env_steps == 32 else 1

    run(Watch(tick), Evaluation(every_seconds=3, episodes=1))
    assert steps_of("eval/return") == [0, 24, 32, 56, 80]


def test_evaluating_more_often_does_not_change_the_weights():
    never = run(Evaluation(every=0), env=Noisy)
    assert not steps_of("eval/return")
    assert same_weights(
        never, run(Evaluation(every=8, episodes=3, deterministic=False), env=Noisy, folder="b")
    )


def test_solved_needs_a_full_window_and_a_confirmation(scores):
    scores += [0.0, 1.0]
    run(SolvedAt(at=1, window=15), Evaluation(every=0, episodes=1), Checkpoints(), steps=200)
    # The window fills at step 64; after the failed confirmation, a fifth of it must be new.
    assert read_curve(RUN.metrics, "eval/return") == [(64, 0.0), (80, 1.0)]
    summary = RUN.read_summary()
    assert (summary["status"], summary["solved_at_step"], saved_step(RUN.last)) == ("solved", 80, 80)


@pytest.mark.parametrize(("by", "solved_at"), [("training", None), ("evaluation", 16)])
def test_evaluation_alone_decides_only_by_option(scores, by, solved_at):
    scores += [0.0, 5.0, 5.0]
    run(SolvedAt(at=2, window=2, by=by), Evaluation(every=16, episodes=1), steps=32)
    assert RUN.read_summary()["solved_at_step"] == solved_at


def test_solving_without_evaluation_is_refused():
    with pytest.raises(ConfigError, match="needs an Evaluation"):
        run(SolvedAt(at=1))


def test_the_best_checkpoint_holds_the_weights_that_scored_best(scores):
    scores += [1.0, 2.0, 7.0, 3.0]
    weights = Watch(lambda model: {name: value.clone() for name, value in model.state_dict().items()})
    run(Evaluation(every=8, episodes=1), weights, Checkpoints(), steps=24)
    best = read_checkpoint(RUN.best)
    assert best["env_steps"] == 16
    assert all(torch.equal(value, weights.seen[16][name]) for name, value in best["state_dict"].items())
    assert "optimizer_states" not in best


def test_a_best_checkpoint_newer_than_the_last_survives_a_resume(scores):
    scores += [1.0, 9.0, 2.0, 2.0]
    run(Evaluation(every=16, episodes=1), StopAt(8), Checkpoints())
    earlier = RUN.last.read_bytes()
    run(Evaluation(every=16, episodes=1), StopAt(16), Checkpoints(), ckpt_path=RUN.last)
    RUN.last.write_bytes(earlier)
    run(Evaluation(every=16, episodes=1), StopAt(32), Checkpoints(), ckpt_path=RUN.last)
    assert not scores
    assert read_checkpoint(RUN.best)["eval_return"] == 9


def test_the_best_checkpoint_of_a_solved_run_is_the_one_that_passed(scores):
    scores += [9.0, 1.0]
    run(Evaluation(every=1000, episodes=1), SolvedAt(at=1, window=2), Checkpoints())
    assert saved_step(RUN.best) == 8


def test_the_summary_holds_every_documented_metric():
    line = (
        f"--model DQN {REPLAY} --steps 120 --data.env tests.support.user_code:Scripted --data.action_repeat 2"
    )
    summary = fit(f"{line} --log.every 40 --data.buffer_size 160").read_summary()
    metrics = summary["metrics"]
    assert {"status", "env_steps", "updates", "solved_at_step", "wall_seconds", "mlflow_run_id"} <= set(
        summary
    )
    for group in ("train", "eval"):
        for suffix in ("", "_median", "_min", "_max"):
            assert (metrics[f"{group}/return{suffix}"], metrics[f"{group}/length{suffix}"]) == (1, 2)
        assert metrics[f"{group}/log/time_sum"] == 1 + 2 + 3 + 4
    expected = {"train/frames": 240, "train/episodes": 60, "train/end/terminated": 20, "train/reward": 0.5}
    expected |= {"train/updates": 23, "replay/size": 120, "replay/fill": 0.75, "replay/ratio": 0.23}
    assert {name: metrics[name] for name in expected} == expected
    positive = ["loss/q", "perf/steps_per_second", "perf/updates_per_second", "perf/memory_mb"]
    positive += [f"time/{section}" for section in ("collect", "update", "evaluate", "log", "save", "startup")]
    assert all(metrics[name] > 0 for name in positive)


def test_progress_is_plain_lines_when_piped(monkeypatch, capsys):
    monkeypatch.setattr(progress, "LINE_SECONDS", 0)
    run(Evaluation(episodes=1), Progress(), steps=24, trainer={"enable_progress_bar": True})
    choice, *lines = capsys.readouterr().out.splitlines()
    assert choice.startswith("Not compiling") and len(lines) == 3
    assert re.fullmatch(r"8/24 steps  return 1\.00  eval 1\.00  [\d,]+/s  \d+:\d\d:\d\d left", lines[0])
    assert re.fullmatch(r"24/24 steps  return 1\.00  eval 1\.00  [\d,]+/s", lines[-1])


def test_progress_is_a_bar_on_a_terminal(monkeypatch):
    screen = io.StringIO()
    screen.isatty = lambda: True
    monkeypatch.setattr(sys, "stdout", screen)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "80")
    run(Progress(), steps=24, trainer={"enable_progress_bar": True})
    assert re.search(r"━.* 24/24 steps  return 1\.0", screen.getvalue())
    assert screen.getvalue().rstrip().endswith("\x1b[?25h")  # The cursor is back.


def test_threads_are_set_for_the_run_only():
    before, watch = torch.get_num_threads(), Watch(lambda _: torch.get_num_threads())
    run(Threads(before + 1), watch, steps=8)
    assert (watch.seen[8], torch.get_num_threads()) == (before + 1, before)


def test_a_video_is_recorded_at_the_end_and_its_failure_costs_only_a_notice(caplog):
    run(Evaluation(episodes=1, max_steps=4, video="end"), env="CartPole-v1", steps=8)
    assert (RUN.artifacts / "videos" / "step_000000008.gif").read_bytes().startswith(b"GIF")
    run(Evaluation(every=8, episodes=1, video="always"), steps=16, folder="blind")
    assert sum("No videos" in message for message in caplog.messages) == 1
    assert RunFolder("blind").read_summary()["status"] == "finished"


def test_a_stock_trainer_gives_a_small_network_one_thread(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    before, seen = torch.get_num_threads(), []
    torch.set_num_threads(2)
    try:
        watch = LambdaCallback(on_train_start=lambda *_: seen.append(torch.get_num_threads()))
        train(PPO(epochs=1), "CartPole-v1", 8, [watch], rollout_steps=1)
        assert seen == [1] and torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(before)
