"""The collector against the bare contract, with no library's environment behind it."""

import subprocess
import sys

import pytest
import torch
from gymnasium import spaces

from lightning_rl.data.collect.collector import Collector
from lightning_rl.envs.batch import EnvBatch, Step
from lightning_rl.policies.random import RandomPolicy
from lightning_rl.spaces import Layout, Spaces
from tests.support.helpers import ROOT


class Countdown(EnvBatch):
    """In torch alone. Row i counts down from i + 2, and is paid its action."""

    spaces = Spaces(Layout(spaces.Box(0, 9, (1,))), Layout(spaces.Discrete(2, start=5)))
    num_envs, start = 2, torch.tensor([[2.0], [3.0]])

    def reset(self, seed):
        self.left = self.start
        return {"observation": self.left}

    def step(self, action):
        after = self.left - 1
        done = after[:, 0] == 0
        self.left = torch.where(done[:, None], self.start, after)
        flags = done, torch.zeros_like(done), torch.ones_like(done)
        logs, reasons = {"log/left": after[:, 0]}, {1: "zero"} if done[1] else {}
        return Step(
            {"observation": after}, action[0], *flags, {"observation": self.left}, done, logs, reasons
        )

    def close(self):
        pass


@pytest.fixture
def collector():
    torch.manual_seed(0)
    (collector := Collector(Countdown(), RandomPolicy(Countdown.spaces))).begin(0)
    return collector


def test_a_rollout_holds_what_the_batch_returned(collector):
    rollout = collector.collect(4)
    assert rollout.obs["observation"][..., 0].T.tolist() == [[2, 1, 2, 1], [3, 2, 1, 3]]
    assert rollout.next_obs["observation"][..., 0].T.tolist() == [[1, 0, 1, 0], [2, 1, 0, 2]]
    assert rollout.first.T.tolist() == [[True, False, True, False], [True, False, False, True]]
    assert rollout.terminated.T.tolist() == [[False, True, False, True], [False, False, True, False]]
    assert rollout.valid.all() and not rollout.truncated.any()
    assert torch.equal(rollout.reward, rollout.action[..., 0] + 5)
    ended = [(e.env, e.length, e.end_reason, e.logs["left_sum"]) for e in rollout.episodes]
    assert ended == [(0, 2, "terminated", 1), (1, 3, "zero", 3), (0, 2, "terminated", 1)]
    assert rollout.episodes[1].total_reward == rollout.reward[:3, 1].sum()


def test_a_batch_that_cannot_be_restored_begins_new_episodes(collector):
    collector.collect(1)
    assert collector.start(0, None, collector.snapshot()) == 2
    assert [episode.length for episode in collector.collect(3).episodes] == [2, 3]


def test_an_environments_own_process_imports_no_torch():
    program = "import sys, lightning_rl.envs.adapters.opening; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], cwd=ROOT).returncode == 0
