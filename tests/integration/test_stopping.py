"""Runs that hang, are hung up on, or are ended by their own environment."""

import ctypes
import os
import pty
import signal
import sys
import time
import warnings
from pathlib import Path
from signal import SIGCONT, SIGHUP, SIGKILL, SIGSTOP, SIGTERM

import gymnasium as gym
import lightning
import pytest

from lightning_rl import PPO
from lightning_rl.callbacks import checkpoints, watchdog
from lightning_rl.errors import ConfigError, TrainingError
from lightning_rl.runs.checkpoint_io import read_checkpoint
from lightning_rl.runs.folder import RunFolder
from tests.support.helpers import command, fit, same_weights, train
from tests.support.processes import PATIENCE, Process, signal_in_round
from tests.support.user_code import CARTPOLE, TINY_PPO, points

pytestmark = pytest.mark.heavy

RUN = RunFolder("run")
LOCAL = "--mlflow.enabled false --run_dir run"
SHORT = f"{CARTPOLE} --steps 256 --eval.every 128"
TROUBLED = f"{TINY_PPO} --steps 256 --checkpoint.every 64 --data.env {__name__}:Troubled"


class Troubled(gym.Wrapper):
    """CartPole, until its 50th step."""

    def __init__(self, trouble=None):
        super().__init__(gym.make("CartPole-v1"))
        self.trouble, self.steps = trouble, 0

    def step(self, action):
        self.steps += 1
        if self.steps == 50 and self.trouble:
            Path("stuck").touch()
            if self.trouble == "exit":
                sys.exit(0)
            if self.trouble == "native":  # Locking it twice waits for good, with the interpreter's lock held.
                lock, libc = ctypes.create_string_buffer(64), ctypes.PyDLL(None)
                libc.pthread_mutex_lock(lock), libc.pthread_mutex_lock(lock)
            wait_for_the_robot()
        return super().step(action)


def wait_for_the_robot():
    time.sleep(PATIENCE)


def impatient(stall=1.0):
    watchdog.STALL_SECONDS, watchdog.STOPPING_SECONDS, watchdog.TICK_SECONDS = stall, 0.6, 0.6
    watchdog.SLACK = checkpoints.WORTH_SAVING_SECONDS = 0
    checkpoints.SAVING_SHARE = float("inf")


def until(condition):
    deadline = time.monotonic() + PATIENCE / 5
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def saved_step():
    return read_checkpoint(RUN.last)["env_steps"]


@pytest.mark.parametrize(("trouble", "code"), [("python", 128 + SIGTERM), ("native", -SIGKILL)])
def test_a_hanging_environment_is_reported_and_a_second_signal_ends_the_run(trouble, code, request):
    process = Process(f"{TROUBLED} --data.env_kwargs.trouble {trouble} --eval.every 0 {LOCAL}", impatient)
    request.addfinalizer(process.process.kill)
    until(lambda: Path("stuck").exists() and "in step" in Path(process.log).read_text())
    os.kill(process.process.pid, SIGTERM)
    process.process.join(1)
    assert process.process.is_alive()
    os.kill(process.process.pid, SIGTERM)
    outcome = process.wait()
    assert outcome.code == code, outcome.output
    assert ("in wait_for_the_robot" in outcome.output) == (trouble == "python")
    assert saved_step() == 64
    assert not process.survivors()


def test_a_suspended_run_goes_on_and_is_not_taken_for_a_stuck_one():
    process = Process(f"{CARTPOLE} --steps 1e9 --eval.every 0 --checkpoint.every 64 {LOCAL}", impatient, 2.0)
    until(lambda: RUN.last.exists() and saved_step() > 1000)
    os.kill(process.process.pid, SIGSTOP)
    time.sleep(5)
    step = saved_step()
    os.kill(process.process.pid, SIGCONT)
    until(lambda: saved_step() > step + 1000)
    os.kill(process.process.pid, SIGTERM)
    outcome = process.wait()
    assert outcome.code == 128 + SIGTERM and 'File "' not in outcome.output, outcome.output


def test_max_time_ends_a_run_that_hangs():
    line = f"{TROUBLED} --data.env_kwargs.trouble python --eval.every 0 --trainer.max_time 00:00:00:03"
    began, outcome = time.monotonic(), Process(f"{line} {LOCAL}", impatient).wait()
    assert outcome.code == 128 + SIGTERM, outcome.output
    assert time.monotonic() - began < PATIENCE / 2
    assert (RUN.read_summary()["status"], saved_step()) == ("interrupted", 64)


def test_a_slow_run_is_not_taken_for_a_stuck_one(monkeypatch, capfd):
    monkeypatch.setattr(watchdog, "TICK_SECONDS", 0.05)
    monkeypatch.setattr(watchdog, "STALL_SECONDS", 1.5)

    def slow():
        return gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda x: time.sleep(0.02) or x)

    train(PPO(epochs=1), slow, 128, num_envs=1, rollout_steps=128)
    assert "no step or update" not in capfd.readouterr().err


def signal_twice():
    from lightning_rl import EnvDataModule
    from tests.support.processes import signal_before

    signal_before(EnvDataModule, "next_round", 3, SIGTERM, SIGTERM)


def test_the_echo_of_a_signal_does_not_cost_the_save():
    assert Process(f"{SHORT} {LOCAL}", signal_twice).wait().code == 128 + SIGTERM
    assert saved_step() == 96


def slow_second_evaluation():
    from lightning_rl.evaluation.jobs import Evaluator
    from tests.support.processes import _before_call

    impatient(stall=PATIENCE)
    _before_call(Evaluator, "finish", 2, lambda: (os.kill(os.getpid(), SIGTERM), wait_for_the_robot()))


def test_a_signal_gives_up_a_long_evaluation_and_loses_one_round():
    outcome = Process(f"{SHORT} {LOCAL}", slow_second_evaluation).wait()
    assert outcome.code == 128 + SIGTERM, outcome.output
    assert "evaluation is given up" in outcome.output
    assert saved_step() == 96
    resumed, reference = fit(SHORT), fit(SHORT, "reference")
    assert same_weights(resumed, reference)
    assert points(resumed) == points(reference)


def close_the_terminal():
    from lightning_rl import EnvDataModule
    from tests.support.processes import _before_call

    window, terminal = pty.openpty()
    os.dup2(terminal, 1), os.dup2(terminal, 2)
    _before_call(EnvDataModule, "next_round", 3, lambda: (os.close(window), os.kill(os.getpid(), SIGHUP)))


def test_closing_the_terminal_saves():
    assert Process(f"{SHORT} {LOCAL}", close_the_terminal).wait().code == 128 + SIGHUP
    assert (RUN.read_summary()["status"], saved_step()) == ("interrupted", 96)


def under_nohup():
    signal.signal(SIGHUP, signal.SIG_IGN)
    signal_in_round(SIGHUP, 3)


def test_under_nohup_a_hang_up_changes_nothing():
    assert Process(f"{SHORT} {LOCAL}", under_nohup).wait().code == 0
    assert saved_step() == 256


@pytest.mark.parametrize("wrapped", [False, True])
def test_an_environment_that_exits_fails_the_run(wrapped, monkeypatch):
    if wrapped:  # As a logger may do.
        exec(compile("def exit(code): raise SystemExit(code)", "hooks.py", "exec"), hooks := {})
        monkeypatch.setattr(sys, "exit", hooks["exit"])
    with pytest.raises(
        TrainingError, match=r"failed at step 100: it called sys.exit\(0\) \(test_stopping.py"
    ):
        fit(f"{TROUBLED} --data.env_kwargs.trouble exit --eval.every 0")
    assert RUN.read_summary()["status"] == "failed"


class Quitter(lightning.Callback):
    def on_train_batch_end(self, *args):
        sys.exit()


def test_no_other_part_can_pass_an_unfinished_run_off_as_a_success():
    with pytest.raises(TrainingError, match=r"(?s)before the run had ended.*in on_train_batch_end"):
        fit(f"{SHORT} --trainer.callbacks {__name__}.Quitter")


def load_the_map(size):
    assert size > 0


def broken(size=0):
    load_the_map(size)


@pytest.mark.parametrize("registered", [False, True])
def test_an_error_in_making_an_environment_shows_where_it_was_raised(registered, monkeypatch):
    monkeypatch.setitem(gym.registry, "Broken-v0", gym.envs.registration.EnvSpec("Broken-v0", broken))
    with pytest.raises(ConfigError, match=r"(?s)AssertionError.*in broken.*in load_the_map") as raised:
        train(PPO(), "Broken-v0" if registered else broken, 8)
    assert "lightning_rl/envs" not in str(raised.value)


def test_a_mistyped_argument_stays_one_line():
    with pytest.raises(ConfigError, match="gravty") as raised:
        train(PPO(), "CartPole-v1", 8, env_kwargs={"gravty": 1})
    assert "\n" not in str(raised.value)


def test_an_environment_that_exits_while_it_is_made_or_checked_is_an_error():
    with pytest.raises(ConfigError, match=r"Cannot make .*SystemExit"):
        train(PPO(), lambda: sys.exit(0), 8)
    with pytest.raises(SystemExit) as raised:
        command(f"check-env {__name__}:always_exits --seconds 0.05")
    assert raised.value.code == 1


def always_exits():
    return gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda _: sys.exit(0))


def grumbling():
    warnings.warn("this map is out of date", stacklevel=1)
    return gym.make("CartPole-v1")


@pytest.mark.parametrize(
    "layout", ["", pytest.param("--data.vectorization subprocess", marks=pytest.mark.heavy)]
)
def test_a_warning_of_every_copy_is_shown_once(layout):
    outcome = Process(f"{TINY_PPO} --steps 32 --data.env {__name__}:grumbling {layout} {LOCAL}").wait()
    assert outcome.code == 0
    assert outcome.output.count("UserWarning: this map is out of date") == 1


def in_a_job(tasks):
    os.environ |= {"SLURM_NTASKS": str(tasks), "SLURM_JOB_NAME": "train", "SLURM_JOB_ID": "7"}
    os.environ |= dict.fromkeys(["SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID"], "0")
    os.environ |= {"SLURM_NTASKS_PER_NODE": str(tasks)} if tasks > 1 else {}


def test_a_job_of_one_task_starts_its_other_ranks():
    outcome = Process(f"{CARTPOLE} --steps 128 --trainer.devices 2 {LOCAL}", in_a_job, 1).wait()
    assert outcome.code == 0, outcome.output
    assert len(read_checkpoint(RUN.last)["EnvDataModule"]["ranks"]) == 2


def test_a_job_with_too_few_tasks_is_refused():
    outcome = Process(f"{CARTPOLE} --steps 128 --trainer.devices 3 {LOCAL}", in_a_job, 2).wait()
    assert outcome.code == 2
    assert "--trainer.devices and num_nodes do not suit the job" in outcome.output
