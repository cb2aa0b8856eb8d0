"""Shared by the tests of sweeps and searches."""

import csv
import os
import signal
import threading
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest

from lightning_rl.runs.folder import read_json, write_json
from tests.support.helpers import command

TINY = (
    "--model PPO --model.hidden [4] --model.epochs 1 --model.batch_size 8 "
    "--data.env tests.support.sweeps.Dial "
    "--data.num_envs 1 --data.rollout_steps 8 --steps 40 --eval.every 8 --eval.episodes 1"
)


OFFLINE = f"{TINY} --mlflow.enabled false"


class Dial(gym.Env):
    """Pays `pay` for each one-step episode. Files in the working folder make it misbehave."""

    observation_space = gym.spaces.Box(-1, 1, (1,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, pay=1.0):
        self.pay, self.steps = 0.0 if Path("unpaid").exists() else float(pay), 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.uniform(-1, 1, 1).astype(np.float32), {}

    def step(self, action):
        self.steps += 1
        if self.steps == 20:
            if Path(f"raise {self.pay:g}").exists():
                raise RuntimeError("the dial broke")
            if Path(f"crash {self.pay:g}").exists():
                os.kill(os.getpid(), signal.SIGKILL)
            if Path("stall").exists():
                Path("stalled").write_text(str(os.getpid()))
                time.sleep(1)
        return self.reset()[0], self.pay, True, False, {}


def wait_for(condition, seconds=120, pause=0.02):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(pause)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def interrupt(line):
    """Run a command, and press Ctrl-C while a run is training."""
    Path("stall").touch()

    def press():
        wait_for(Path("stalled").exists)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background shell ignores it.
    threading.Thread(target=press, daemon=True).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            command(line)
    finally:
        signal.signal(signal.SIGINT, before)
    Path("stall").unlink()
    assert has_ended(int(Path("stalled").read_text()))


def as_if_older(path, *added):
    """Make a study's manifest one of a release that lacked these options."""
    manifest = read_json(Path(path, "study.json"))
    for entry in manifest.get("variants", {"": manifest}).values():
        for name in added:
            del entry["options"][name]
    write_json(Path(path, "study.json"), manifest)


def rows(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def started(capsys):
    return [line for line in capsys.readouterr().out.splitlines() if line.endswith(("starting", "resuming"))]
