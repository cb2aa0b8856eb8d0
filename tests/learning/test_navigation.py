import gymnasium as gym
import numpy as np
import pytest
import torch

import lightning_rl as rl
from benchmarks.navigation import Atlas, measure
from lightning_rl.envs.builtin.rooms import Rooms
from tests.support.helpers import fit, train


class Hairpin(gym.Env):
    """A corridor that turns back on itself. It shows (x, y)."""

    observation_space = gym.spaces.Box(-1, 2, (2,))
    action_space = gym.spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.at = np.array([self.np_random.random(), self.np_random.choice([0.15, 0.85])], np.float32)
        return self.at, {}

    def step(self, action):
        to = np.clip(self.at + 0.1 * action, 0, 1)
        if to[0] > 0.7 or abs(to[1] - 0.5) > 0.2:
            self.at = to
        return self.at, 0.0, False, False, {}


def test_a_navigator_walks_round_a_wall_that_locomotion_alone_runs_into():
    sizes = {"hidden": [32, 32], "features": 8, "lr": 5e-3, "updates_per_step": 0.02}
    model = rl.Distance(**sizes)
    trainer = train(model, Hairpin, 20_000, [rl.LocomotionLearning(**sizes)], num_envs=16, time_limit=600)
    assert model.clock.latest["explore/distance_test_error"] < 0.15 and model.clock.updates > 700
    trainer.save_checkpoint("both.ckpt")
    navigator, goal = rl.load_navigator("both.ckpt", landmarks=100), np.array([0.1, 0.85], np.float32)

    def closest(plan):
        assert navigator.set_goal(goal, plan).tolist() == [True]
        env, state, gaps = Hairpin(), None, []
        env.at = np.array([0.1, 0.15], np.float32)
        for _ in range(150):
            action, state = navigator.predict(env.at, state, deterministic=False)
            gaps.append(np.linalg.norm(env.step(action)[0] - goal))
        return min(gaps)

    with pytest.raises(ValueError, match="no goal"):
        navigator.predict(goal)
    torch.manual_seed(0)
    assert closest(plan=True) < 0.05 and closest(plan=False) > 0.5
    assert rl.Distance.load_from_checkpoint("both.ckpt").extensions["distance"].network.offset != 3


@pytest.mark.slow
def test_the_presets_learn_to_navigate_the_maze():
    runs = [fit(f"--config explore/{name} --seed 101", name) for name in ("distance", "locomotion")]
    assert runs[0].read_summary()["metrics"]["explore/distance_test_error"] <= 0.1
    near, shuffled, far, alone = measure(
        rl.load_navigator("distance", "locomotion"), Atlas(Rooms()), 101
    ).values()
    assert near > 3 * shuffled and far > 0.8 and alone < 0.1
