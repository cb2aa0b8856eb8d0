import numpy as np
import pytest

from lightning_rl import DQN, SAC, TD3, Goals, evaluate_policy
from lightning_rl.envs.builtin.bit_flip import BitFlip
from lightning_rl.envs.builtin.reach import Reach
from tests.support.helpers import train


def success(model, env, steps, relabel, score, **data):
    train(model, env, steps, [Goals(relabel)] if relabel else [], num_envs=8, rollout_steps=4, **data)
    return np.mean([score(episode) for episode in evaluate_policy(model.policy, env, 40)])


def test_dqn_flips_bits_only_with_hindsight():
    def run(relabel):
        model = DQN(lr=5e-3, gamma=0.8, n_step=1, batch_size=128, target_every=25, hidden=[128])
        return success(
            model, lambda: BitFlip(10), 3000, relabel, lambda e: e.logs["success_max"], warmup_steps=500
        )

    assert run("future") > 0.8 and run(None) < 0.2


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [SAC, TD3])
def test_actor_critics_reach_a_small_goal_only_with_hindsight(algorithm):
    def run(relabel):
        options = {"temperature": 0.02} if algorithm is SAC else {}
        model = algorithm(lr=3e-3, gamma=0.8, tau=0.05, batch_size=128, hidden=[64, 64], **options)
        return success(
            model,
            lambda: Reach(tolerance=0.04),
            3000,
            relabel,
            lambda e: e.logs["final_distance_max"],
            warmup_steps=500,
        )

    assert run("future") < 0.15 and run(None) > 0.3
