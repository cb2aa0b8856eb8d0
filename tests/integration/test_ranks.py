import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import lightning
import psutil
import pytest
import torch
from torch import nn

import lightning_rl as rl
from lightning_rl.core.batches import Rollout
from lightning_rl.errors import ConfigError, RunnerLost
from lightning_rl.runs.folder import RunFolder
from lightning_rl.runs.journal import read_curve, read_entries
from tests.support import processes
from tests.support.envs import Match, Tagged
from tests.support.helpers import ROOT, Watch, assert_replay_is_true, fit, same_weights, train
from tests.support.ranks import assert_equal_weights, learned, on_two_ranks


class Normed(nn.Module):
    def __init__(self, shapes):
        super().__init__()
        self.norm = nn.BatchNorm1d(next(iter(shapes.values()))[0])

    def forward(self, inputs):
        return self.norm(*inputs.values())


MODELS = {
    "ppo": lambda: rl.PPO(lr=1e-2, hidden=[8], batch_size=8, kl_stop=1e-3, kl_target=0.01),
    "sac": lambda: rl.SAC(
        hidden=[8], batch_size=8, auto_reward_scale=True, normalize_observations=True, encoder=Normed
    ),
}


def pendulum(trainer, name, steps, folder, ckpt_path=None):
    model, watch = MODELS[name](), Watch()
    callbacks = [rl.RunRecord(), rl.Evaluation(every=64, episodes=3, max_steps=10), watch]
    callbacks += [rl.TrainingMetrics(every_seconds=0.05), rl.Checkpoints(every_seconds=0.2)]
    data = {"num_envs": 2, "rollout_steps": 8, "time_limit": 12} | (
        {"warmup_steps": 64} if name == "sac" else {}
    )
    # With no seed, each rank would draw its own.
    seed = None if folder == "unseeded" else 0
    torch.manual_seed(os.getpid())
    train(
        model,
        "Pendulum-v1",
        steps,
        callbacks,
        seed,
        ckpt_path,
        trainer | {"default_root_dir": folder},
        **data,
    )
    return learned(model), model.clock.state_dict(), watch.rollout, watch.episodes


@pytest.mark.parametrize(("name", "nodes"), [("ppo", 1), ("sac", 2)])
def test_ranks_have_their_own_data_and_agree_on_all_else(name, nodes):
    (weights, clock, rollout, episodes), other = on_two_ranks(pendulum, name, 128, "unseeded", nodes=nodes)
    assert_equal_weights(weights, other[0])
    assert clock["env_steps"] == other[1]["env_steps"] == 128 == rollout.steps + other[2].steps
    assert clock["updates"] == other[1]["updates"]
    assert clock["updates"] == 64 if name == "sac" else 4 <= clock["updates"] < 4 * 10 * 2  # KL stops came.
    assert not torch.equal(rollout.action, other[2].action) and episodes == other[3] and len(episodes) == 8

    (seen,) = Rollout.beside([rollout, other[2]]).obs.values()
    assert len(seen[0].unique(dim=0)) == 4
    statistics = "policy.preprocess.inputs.0.normalizer"
    torch.testing.assert_close(weights[f"{statistics}.mean"], seen.double().mean((0, 1)))
    torch.testing.assert_close(weights[f"{statistics}.variance"], seen.double().var((0, 1), correction=0))

    folder = RunFolder("unseeded")
    assert [step for step, _ in read_curve(folder.metrics, "eval/return")] == [0, 64, 128]
    assert folder.read_summary()["metrics"]["eval/end/cut"] == 3


@pytest.mark.heavy
@pytest.mark.parametrize("name", MODELS)
def test_resume_is_exact(name):
    whole = on_two_ranks(pendulum, name, 192, "whole")
    on_two_ranks(pendulum, name, 96, "parts")
    parts = on_two_ranks(pendulum, name, 192, "parts", "parts/checkpoints/last.ckpt")
    assert_equal_weights(whole[0][0], parts[1][0])
    with pytest.raises(ConfigError, match=r"has 2 learner rank\(s\)"):
        pendulum({}, name, 256, "parts", "parts/checkpoints/last.ckpt")


def one_step(trainer):
    """Plain gradient descent on w · (rank + 1), whose mean gradient is 1.5."""

    class Descent(rl.PolicyGradient):
        def configure_optimizers(self):
            self.w = nn.Parameter(torch.zeros(()))
            self.optimizer = torch.optim.SGD([self.w], 1.0)
            return self.optimizer

        def update(self, batch):
            self.minimize(self.w * (self.global_rank + 1), self.optimizer)

    model = Descent()
    train(model, Match, 1, trainer=trainer, num_envs=1, rollout_steps=1)
    return model.w.item()


def test_gradients_are_averaged():
    assert on_two_ranks(one_step) == [-1.5, -1.5]


def solve(trainer, compiled):
    model = rl.PPO(lr=1e-2, hidden=[8], compile=compiled)
    callbacks = [rl.Evaluation(every=0, episodes=1), rl.SolvedAt(0.95, window=40)]
    train(model, Match, 5000, callbacks, trainer=trainer, num_envs=2, rollout_steps=16)
    graphs = sum(
        len(step._graphs or ())
        for body in model._compiled_steps._bodies.values()
        for step, _ in body.values()
    )
    return learned(model), model.clock.solved_at_step, graphs


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_ranks_learn_and_agree_that_it_is_solved(compiled):
    first, second = on_two_ranks(solve, compiled)
    assert first[1] == second[1] > 64 and first[2] == compiled
    assert_equal_weights(first[0], second[0])


def consolidate(trainer):
    model = rl.PPO(hidden=[8], epochs=1)
    callbacks = [
        rl.Evaluation(every=0, episodes=1, max_steps=5),
        rl.TaskSequence("ewc", episodes=1, reset_critic=True),
    ]
    data = {"num_envs": 1, "rollout_steps": 8, "tasks": [{}, {"scale": {"g": 2}}]}
    train(model, "Pendulum-v1", 64, callbacks, trainer=trainer, **data)
    return learned(model) | dict(model.extensions.named_buffers())


def test_ranks_go_through_a_sequence_with_one_penalty_and_one_new_critic():
    first, second = on_two_ranks(consolidate)
    assert_equal_weights(first, second)
    assert first["ewc.importance"].any()


def stop_one(trainer, how):
    def stop(trainer):
        if trainer.global_rank == 1 and how == "signal":
            signal.raise_signal(signal.SIGTERM)
        trainer.should_stop = trainer.global_rank == 1 and how == "callback"

    model, code = rl.PPO(epochs=1), None
    try:
        train(
            model,
            Match,
            999,
            [Watch({2: stop}), rl.Checkpoints()],
            trainer=trainer,
            num_envs=1,
            rollout_steps=4,
        )
    except SystemExit as error:
        code = error.code
    return model.clock.env_steps, code


@pytest.mark.parametrize(("how", "codes"), [("signal", [143, 0]), ("callback", [None, None])])
def test_stopping_one_rank_stops_both_with_a_checkpoint(how, codes):
    assert on_two_ranks(stop_one, how) == [(16, code) for code in codes]
    assert torch.load(RunFolder(".").last, weights_only=True)["env_steps"] == 16


def lose_a_runner(trainer, ckpt_path=None):
    def strike(trainer):
        if trainer.global_rank == 1 and ckpt_path is None:
            os.kill(multiprocessing.active_children()[0].pid, signal.SIGKILL)

    model = rl.DQN(n_step=1, hidden=[8], batch_size=8)
    data = {"num_envs": 2, "rollout_steps": 3, "warmup_steps": 12, "runners": rl.Runners(1, restarts=0)}
    try:
        trainer = train(
            model, Tagged, 60, [Watch({2: strike}), rl.Checkpoints()], 0, ckpt_path, trainer, **data
        )
    except RunnerLost as error:
        return str(error)
    assert_replay_is_true(trainer.datamodule.replay)
    return model.clock.env_steps


@pytest.mark.heavy
def test_a_runner_lost_on_one_rank_saves_all_and_leaves_no_false_transition():
    first, second = on_two_ranks(lose_a_runner)
    assert first == second and first.startswith("On rank 1: Runner 0 died (exit code -9) at step 24")
    assert on_two_ranks(lose_a_runner, RunFolder(".").last) == [60, 60]


class Witness(lightning.Callback):
    """For the command line: keeps each rank's weights and sockets. `doom` is a fault for rank 1."""

    def __init__(self, doom: str = ""):
        self.doom = doom

    def on_train_batch_end(self, trainer, model, *args):
        addresses = [link.laddr.ip for link in psutil.Process().net_connections()]
        torch.save((learned(model), addresses), f"rank{trainer.global_rank}")
        if trainer.global_rank == 1 and self.doom == "runner":
            os.kill(multiprocessing.active_children()[0].pid, signal.SIGKILL)
        if trainer.global_rank == 1 and self.doom == "error":
            raise ConfigError("Only here.")
        if trainer.global_rank == 1 and self.doom in ("die", "kill_first"):
            os.kill(os.getpid() if self.doom == "die" else os.getppid(), signal.SIGKILL)


WITNESS = "--trainer.callbacks+ tests.integration.test_ranks.Witness"


@pytest.mark.heavy
def test_the_command_line_starts_the_ranks_and_only_one_of_them_logs(tracking_uri):
    from lightning_rl.runs import store

    run = processes.Process(f"--config scale/ddp --steps 1024 --eval.episodes 2 --model.epochs 1 {WITNESS}")
    code, output = run.wait()
    assert code == 0 and output.count("Training PPO") == output.count("Run finished") == 1, output
    assert not run.survivors()
    (first, addresses), (second, more) = torch.load("rank0"), torch.load("rank1")
    assert_equal_weights(first, second)
    assert set(addresses + more) == {"127.0.0.1"}
    (folder,) = (RunFolder(path.parent) for path in Path("mlruns").glob("*/summary.json"))
    assert folder.read_summary()["env_steps"] == 1024
    assert len([entry for entry, _ in read_entries(folder.metrics) if "eval/return" in entry["metrics"]]) == 2
    client = store.open_client(tracking_uri)
    assert len(client.search_runs([found.experiment_id for found in client.search_experiments()])) == 1


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("doom", "code", "message"),
    [
        ("die", 1, "Error: Another learner rank has died"),
        pytest.param("error", 1, "Error: Learner rank 1 failed: Only here.", marks=pytest.mark.slow),
        pytest.param("kill_first", -signal.SIGKILL, "", marks=pytest.mark.slow),
    ],
)
def test_a_lost_rank_ends_the_run_and_leaves_no_process(doom, code, message):
    line = f"--config scale/ddp --eval.every 0 --mlflow.enabled false --run_dir run {WITNESS}"
    run = processes.Process(f"{line} --trainer.callbacks.doom {doom}")
    outcome = run.wait()
    assert outcome.code == code and message in outcome.output and "Traceback" not in outcome.output
    assert not run.survivors() and RunFolder("run").last.exists()


@pytest.mark.slow
def test_on_the_command_line_a_lost_runner_saves_the_run():
    line = f"--config scale/ddp --eval.every 0 --mlflow.enabled false --run_dir run {WITNESS}"
    run = processes.Process(f"{line} --trainer.callbacks.doom runner --runners.count 1 --runners.restarts 0")
    code, output = run.wait()
    assert code == 1 and output.count("Runner 0 died") == 1 and "Traceback" not in output
    assert not run.survivors() and torch.load(RunFolder("run").last, weights_only=True)["env_steps"] == 512


def test_a_rank_that_is_still_starting_ends_with_the_first():
    run = processes.Process("--config scale/ddp --mlflow.enabled false")
    while not psutil.Process(run.process.pid).children():
        time.sleep(0.01)
    run.process.kill()
    assert run.wait().code == -signal.SIGKILL and not run.survivors()


@pytest.mark.slow
def test_ranks_with_runners_resume_exactly():
    line = "--config scale/ddp --runners.count 1 --runners.max_lag 1 --eval.background true --model.epochs 1"
    fit(f"{line} --steps 1024", "parts")
    assert same_weights(fit(f"{line} --steps 2048", "whole"), fit(f"{line} --steps 2048", "parts"))


@pytest.mark.slow
def test_the_slurm_script_requeues_when_told_that_time_is_short_and_then_resumes():
    tools = {
        # One task, which gets the scheduler's signal once it has saved for the first time.
        "srun": f"""shift 2
            {sys.executable} {ROOT}/run.py "$@" &
            if [ ! -e requeued ]; then
                until [ -e runs/job-7/checkpoints/last.ckpt ]; do sleep 0.1; kill -0 $! || exit 1; done
                kill -USR1 $!
            fi
            wait $!""",
        "scontrol": 'echo "$@" >> requeued',
    }
    for name, body in tools.items():
        Path(name).write_text(f"#!/bin/sh\n{body}\n")
        Path(name).chmod(0o755)
    job = {"SLURM_JOB_ID": "7", "SLURM_NNODES": "1", "SLURM_NTASKS": "1", "SLURM_NTASKS_PER_NODE": "1"}
    job |= {"PATH": f"{Path.cwd()}{os.pathsep}{os.environ['PATH']}"}
    options = "--model PPO --data.env CartPole-v1 --steps 8192 --eval.every 0 --mlflow.enabled false"
    for status in ("interrupted", "finished"):
        subprocess.run([ROOT / "examples/slurm.sh", *options.split()], env=os.environ | job, check=True)
        assert RunFolder("runs/job-7").read_summary()["status"] == status
        assert Path("requeued").read_text() == "requeue 7\n"
    assert same_weights(RunFolder("runs/job-7"), fit(options))
