"""A large batch in blocks gives what it would whole."""

import pytest
import torch

from lightning_rl import PPO
from lightning_rl.algorithms import blocks
from lightning_rl.envs.builtin.servos import Servos
from lightning_rl.networks.normalizers import MANY_ROWS, Normalizer
from tests.support.helpers import traced_only, train
from tests.support.simulators import Vector


@pytest.mark.parametrize(
    ("env", "options"),
    [
        (Servos, {"lr_schedule": "adaptive", "value_clip": 0.2, "activation": "elu", "entropy_coef": 0.01}),
        (Servos, {"compile": True, "activation": "elu", "advantages_over": "rollout"}),
        (
            lambda num_envs: Vector(num_envs, "next_step", declared=True),
            {"frame_stack": 2, "kl_target": 0.01},
        ),
        (lambda num_envs: Vector(num_envs, finals=True), {}),
    ],
)
def test_ppo_learns_the_same_in_blocks(env, options, monkeypatch, caplog):
    def learned(rows):
        monkeypatch.setattr(blocks, "BLOCK_ROWS", rows)
        with traced_only():
            train(
                model := PPO(hidden=[8], epochs=2, minibatches=2, **options),
                env,
                420,
                num_envs=10,
                rollout_steps=14,
            )
        return model

    whole, counted, summed = learned(1000), [], blocks.summed
    monkeypatch.setattr(blocks, "summed", lambda *args: counted.append(1) or summed(*args))
    parted = learned(8)
    assert len(counted) == parted.clock.updates == whole.clock.updates
    assert "Could not compile" not in caplog.text
    torch.testing.assert_close(parted.state_dict(), whole.state_dict(), atol=2e-5, rtol=1e-4)
    for name in ("loss/policy", "loss/value", "train/kl", "train/explained_variance"):
        assert parted.clock.latest[name] == pytest.approx(whole.clock.latest[name], rel=1e-3, abs=1e-6)


def test_many_rows_with_a_large_offset_are_measured_as_in_doubles():
    values = 1e4 + 0.1 * torch.randn(3 * MANY_ROWS, 2, generator=torch.Generator().manual_seed(0))
    (normalizer := Normalizer((2,))).observe(values)
    torch.testing.assert_close(normalizer.mean, values.double().mean(0), atol=1e-6, rtol=0)
    torch.testing.assert_close(normalizer.variance, values.double().var(0, correction=0), atol=0, rtol=1e-5)
