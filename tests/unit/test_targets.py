"""Losses on linear networks with chosen weights, in which each target network differs from its source."""

import math

import pytest
import torch
from gymnasium import spaces as S
from torch import nn

from lightning_rl import AWAC, DQN, IQL, SAC, TD3
from lightning_rl.core.batches import Transitions
from lightning_rl.core.clock import Clock
from lightning_rl.spaces import Layout, Spaces

NUMBER = S.Box(-1, 1, (1,))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Gain(nn.Module):
    """An encoder with one weight."""

    def __init__(self, shapes):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self, inputs):
        return self.gain * inputs["observation"]


def built(model, action=NUMBER):
    """It takes no steps."""
    model.build(Spaces(Layout(S.Box(-9, 9, (1,))), Layout(action)))
    model.clock, model.minimize = Clock(1), lambda loss, optimizer: loss.detach()
    model.configure_optimizers()
    return model


def assign(module, *values):
    for param, value in zip(module.parameters(), values, strict=True):
        param.data = torch.tensor(value, dtype=torch.float32).view_as(param)


def transitions(*rows):
    obs, action, reward, discount, next_obs = torch.tensor(rows, dtype=torch.float32).T
    seen, following = ({"observation": part[:, None]} for part in (obs, next_obs))
    return Transitions(seen, action[:, None], reward, discount, following)


def with_gains(model):
    """The encoder doubles the observation, and its target copy multiplies it by 5."""
    assign(model.policy.encoder, 2)
    assign(model.target_encoder, 5)
    return model


@pytest.mark.parametrize(("kind", "options", "weight"), [(SAC, {"temperature": 1e-9}, 0.5), (TD3, {}, 1)])
def test_the_critics_targets_read_the_target_encoder(kind, options, weight):
    model = with_gains(built(kind(hidden=[], encoder=Gain, **options)))
    for critics in (model.critics, model.target_critics):
        assign(critics, [[1, 0], [1, 0]], [0, 0])  # Q is the feature.
    batch = transitions((1, 0, 1, 0.5, 3))
    loss = (model.step(batch) if kind is SAC else model.step(batch, with_actor=False))["loss/critic"]
    assert loss.item() == pytest.approx(weight * 2 * (1 + 0.5 * 5 * 3 - 2) ** 2)


def test_dqn_reads_the_target_encoder_and_weighs_its_loss_but_not_its_priorities():
    model = with_gains(built(DQN(hidden=[], dueling=False, encoder=Gain), S.Discrete(2)))
    for head in (model.policy.head, model.target_head):
        assign(head, [1, 0], [0, 0])
    batch = transitions((1, 0, 1, 0.5, 3), (1, 1, 0.5, 0, 3))._replace(weight=torch.tensor([0.25, 1]))
    results = model.step(batch)
    assert results["priority"].tolist() == [1 + 0.5 * 5 * 3 - 2, 0.5]
    assert results["loss/q"].item() == (0.25 * (6.5 - 0.5) + 0.5 * 0.5**2) / 2


def offline_losses(model):
    """The critics give (1.5, 1.5) and (0.5, 0.5), and the policy's means miss the actions by 0.5 and 0.75."""
    assign(model.policy.head, 0.25, 0)  # a = s / 4, with a spread of 1.
    assign(model.critics.learned, [[1, 1], [1, 1]], [1, 0])  # The lesser is s + a.
    assign(model.critics.slow, [[2, 4], [2, 4]], [0, 1])  # The lesser is 2 s + 4 a.
    losses = model.held_out(transitions((0, 0.5, 1, 0.5, 2), (1, -0.5, 2, 0, 3)))
    return {name: loss.item() for name, loss in losses.items()}


SURPRISE = [0.5 * miss**2 + 0.5 * math.log(2 * math.pi) for miss in (0.5, 0.75)]


def test_awac_values_the_policys_next_action_with_the_slow_critics(monkeypatch):
    monkeypatch.setattr(torch, "randn_like", torch.zeros_like)
    losses = offline_losses(built(AWAC(hidden=[], beta=0.5)))
    targets = 1 + 0.5 * (2 * 2 + 4 * 0.5), 2
    assert losses["critic"] == pytest.approx(sum((y - q) ** 2 for y in targets for q in (1.5, 0.5)) / 4)
    share = 1 / (1 + math.exp((-0.75 - 0.5) / 0.5))  # The advantages are 0.5 and −0.75.
    assert losses["actor"] == pytest.approx(share * SURPRISE[0] + (1 - share) * SURPRISE[1])


def test_iql_fits_v_to_the_slow_critics_and_the_critics_to_v():
    assign((model := built(IQL(hidden=[], expectile=0.7, inverse_temperature=3))).value, 1, 0)  # V = s.
    losses = offline_losses(model)
    assert losses["value"] == pytest.approx((0.7 * 2**2 + 0.3 * 1**2) / 2)  # The advantages are 2 and −1.
    assert losses["critic"] == pytest.approx((0.5**2 + 1.5**2) / 2)  # Both targets are 2.
    assert losses["actor"] == pytest.approx((100 * SURPRISE[0] + math.exp(-3) * SURPRISE[1]) / 2)
