"""Sizes that cannot work are refused before they are allocated."""

import resource
import time

import gymnasium as gym
import numpy as np
import psutil
import pytest

from lightning_rl import DQN, PPO
from lightning_rl.backend import limits
from lightning_rl.core import memory
from lightning_rl.errors import ConfigError
from tests.support.helpers import Watch, train
from tests.support.processes import PATIENCE, Process, start

MIB = 2**20


def capped():
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2048 * MIB,) * 2)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("before", "option", "value"),
    [
        ("", "--model.hidden", "[1e7,1e7]"),
        ("", "--model.hidden", "[20000,20000]"),
        ("", "--model.frame_stack", "1e9"),
        ("--model.recurrent true", "--model.memory_size", "1e6"),
        ("--model DQN", "--model.batch_size", "1e10"),
        ("--model DQN", "--model.n_step", "1e9"),
        ("--model DQN", "--data.buffer_size", "1e9"),
        ("--model DreamerV3", "--model.deter", "8e6"),
        ("--model DreamerV3", "--model.layers", "1e9"),
        ("--explore.bonus rnd", "--explore.hidden", "[1e7,1e7]"),
        ("", "--data.num_envs", "1e6"),
        ("--data.vectorization subprocess", "--data.num_envs", "1000"),
        ("--data.vectorization native", "--data.num_envs", "1e10"),
        ("--data.env Go1JoystickFlatTerrain-v1 --data.vectorization envpool", "--data.num_envs", "4096"),
        ("", "--data.rollout_steps", "1e12"),
        ("", "--eval.episodes", "1e9"),
        ("", "--runners.count", "1e6"),
    ],
)
def test_an_absurd_size_is_refused_in_one_line_that_names_it(before, option, value):
    line = f"--data.env CartPole-v1 --mlflow.enabled false {before} {option} {value}"
    process = Process(line if "--model " in line else f"--model PPO {line}", capped)
    began, outcome = time.monotonic(), process.wait()
    assert outcome.code == 2, outcome.output
    assert (last := outcome.output.splitlines()[-1]).startswith("Error: ") and option in last
    assert time.monotonic() - began < 60


class Snapshot(gym.Env):
    """A picture of 6,912 bytes, in episodes of one step or of a hundred."""

    observation_space, action_space = gym.spaces.Box(0, 255, (48, 48, 3), np.uint8), gym.spaces.Discrete(2)

    def __init__(self, length=1, ballast=0):
        self.length, self.ballast = length, np.ones(ballast, np.uint8)

    def reset(self, *, seed=None, options=None):
        self.left = self.length
        return np.zeros((48, 48, 3), np.uint8), {}

    def step(self, action):
        self.left -= 1
        return np.zeros((48, 48, 3), np.uint8), 0.0, not self.left, False, {}


def test_final_observations_count_as_soon_as_their_rate_is_known(monkeypatch):
    monkeypatch.setattr(memory, "free_memory", lambda: 600 * MIB)
    options = {"buffer_size": 50_000, "warmup_steps": 10_000, "rollout_steps": 100}
    trainer = train(DQN(), lambda: Snapshot(100), 6000, **options)
    frames = 50_000 * 48 * 48 * 3
    assert trainer.datamodule.current_run.memory.parts["replay"].size == pytest.approx(1.02 * frames, 0.01)
    with pytest.raises(
        ConfigError, match=r"99\d MiB is for a replay .* final observations.*--data.buffer_size"
    ):
        train(DQN(), Snapshot, 6000, [watch := Watch()], **options)
    assert not watch.rounds


def train_heavy_environments():
    memory.free_memory, made = lambda: 2000 * MIB, []
    with pytest.raises(ConfigError, match=r"for 100 environments.*Lower --data.num_envs"):
        train(PPO(), lambda: made.append(1) or Snapshot(ballast=50 * MIB), 8, num_envs=100)
    assert len(made) <= 3


def test_heavy_environments_are_weighed_before_all_are_made():
    # In this process the first copies would reuse what earlier tests freed, and seem to weigh nothing.
    process = start(train_heavy_environments)
    process.join(PATIENCE)
    assert process.exitcode == 0


@pytest.mark.parametrize(
    ("membership", "root", "limit", "unlimited", "used"),
    [
        ("0::/slurm/job_7/step_0", "", "memory.max", "max", "anon"),
        (
            "5:cpu:/\n4:memory:/slurm/job_7/step_0",
            "memory",
            "memory.limit_in_bytes",
            2**63 - 4096,
            "total_rss",
        ),
    ],
)
def test_the_limit_of_a_jobs_own_cgroup_counts(
    membership, root, limit, unlimited, used, tmp_path, monkeypatch
):
    (tmp_path / "cgroup").write_text(membership)
    for group, most in {"": unlimited, "slurm/job_7": 500 * MIB, "slurm/job_7/step_0": unlimited}.items():
        (folder := tmp_path / root / group).mkdir(parents=True, exist_ok=True)
        (folder / limit).write_text(f"{most}\n")
        (folder / "memory.stat").write_text(f"{used} {100 * MIB}\nfile {300 * MIB}\n")
    monkeypatch.setattr(limits, "MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(limits, "CGROUPS", tmp_path)
    assert limits.free_memory() == 400 * MIB
