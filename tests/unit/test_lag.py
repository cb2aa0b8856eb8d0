"""The corrections for rollouts that an older policy collected."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from torchrl.objectives.value.functional import vtrace_advantage_estimate

import lightning_rl as rl
from lightning_rl.data.collect.collector import Collector
from lightning_rl.envs.adapters.opening import open_batch
from lightning_rl.envs.source import EnvSource
from lightning_rl.functional.returns import gae
from tests.support.envs import BOX
from tests.support.helpers import train


def test_traces_give_torchrls_vtrace_targets():
    torch.manual_seed(0)
    reward, value, next_value, log_ratio = torch.randn(4, 12, 5)
    terminated = torch.rand(12, 5) < 0.15
    done = terminated | (torch.rand(12, 5) < 0.15)
    trace = log_ratio.exp().clamp(max=1)
    ours = value + trace * gae(reward, value, next_value, terminated, done, 0.9, 1.0, trace)
    parts = (log_ratio, torch.zeros(12, 5), value, next_value, reward, done, terminated)
    _, theirs = vtrace_advantage_estimate(0.9, *(part.T.unsqueeze(-1) for part in parts))
    torch.testing.assert_close(ours, theirs.squeeze(-1).T)


class Arms(gym.Env):
    """One step: arm 0 pays 1, arm 1 pays 0."""

    observation_space, action_space = BOX, gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), float(action == 0), True, False, {}


@pytest.mark.parametrize("algorithm", [rl.PPO, rl.PolicyGradient])
def test_the_corrected_gradient_is_the_present_policys_and_the_uncorrected_one_is_not(algorithm):
    options = {"epochs": 1, "batch_size": 4000} if algorithm is rl.PPO else {}
    model = algorithm(normalize_advantages=False, normalize_rewards=False, hidden=[], **options)
    train(model, Arms, 1, num_envs=1, rollout_steps=1)
    bias, gradients = model.policy.head.layers[0].bias, []

    def note_gradient(loss, optimizer):
        if (gradient := torch.autograd.grad(loss, bias, allow_unused=True)[0]) is not None:
            gradients.append(gradient[0].item())
        return loss.detach()

    def prefer_first(chance):
        with torch.no_grad():
            bias.copy_(torch.tensor([chance, 1 - chance]).log())
            model.critic.layers[0].bias.zero_()

    prefer_first(0.3)
    collector = Collector(open_batch(EnvSource(Arms), 20), model.policy)
    collector.begin(0)
    rollout = collector.collect(200)
    behaviour = model.policy.log_prob(rollout)
    prefer_first(0.5)
    model.minimize = note_gradient
    for rollout.log_prob in (behaviour, None):
        model.update(rollout)
    # The return is p, whose slope in the first logit is p (1 − p). Uncorrected, one p is the old policy's.
    assert gradients == pytest.approx([-0.5 * 0.5, -0.3 * 0.5], abs=0.02)
