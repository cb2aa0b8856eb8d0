import numpy as np
import pytest
from gymnasium import spaces

from lightning_rl import DreamerV3, ReplayRatio, evaluate_policy
from tests.support.envs import Cue, Recall
from tests.support.helpers import train

LEARNER = {"deter": 16, "hidden": 24, "latents": 2, "classes": 4, "layers": 1, "bins": 63, "lr": 1e-2}


class UnevenRecall(Recall):
    """Pays 3 for one cue and 1 for the other. Equal pay is the XOR of cue and action: slow to model."""

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward * (1 + 2 * self.cue), *rest


@pytest.mark.heavy
def test_a_tiny_model_learns_a_memory_task():
    model = DreamerV3(**LEARNER, length=4, batch_size=64, horizon=3, entropy_coef=0.5)
    data = {"env_kwargs": {"delay": 2}, "warmup_steps": 160, "buffer_size": 2000}
    train(model, UnevenRecall, 1600, [ReplayRatio(0.25)], **data)
    # With no memory, half the answers are wrong.
    assert all(episode.total_reward for episode in evaluate_policy(model.policy, lambda: UnevenRecall(2), 40))


@pytest.mark.heavy
def test_a_tiny_model_finds_the_best_continuous_action():
    def env():
        return Cue(action_space=spaces.Box(0, 8, (1,)), score=lambda action, cue: -abs(action[0] - 6))

    model = DreamerV3(**LEARNER, length=2, batch_size=64, horizon=1, entropy_coef=0.1)
    train(model, env, 1000, [ReplayRatio(0.25)], warmup_steps=400, buffer_size=2000)
    assert model.policy.predict(np.ones(1, np.float32))[0] == pytest.approx(6, abs=0.7)
