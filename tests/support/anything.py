"""Shared by the tests of every pairing."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from tools.combinations import ACTIONS

POINT, IMAGE = spaces.Box(-1, 1, (2,)), spaces.Box(0, 255, (8, 8, 1), np.uint8)


OBSERVATIONS = {
    "vector": POINT,
    "image": IMAGE,
    "nested": spaces.Dict(
        observation=spaces.Tuple([IMAGE, spaces.Discrete(3)]), achieved_goal=POINT, desired_goal=POINT
    ),
}


class Anything(gym.Env):
    """Shows noise, and fails on an action that its space or mask rules out."""

    def __init__(self, actions="discrete", observations="vector"):
        self.action_space, self.masked = ACTIONS[actions], actions == "masked"
        self.observation_space = OBSERVATIONS[observations]

    def draw(self, space):
        if isinstance(space, spaces.Dict):
            return {key: self.draw(part) for key, part in space.items()}
        if isinstance(space, spaces.Tuple):
            return self.draw(space[0]), self.time % 3
        return self.np_random.uniform(space.low, space.high).astype(space.dtype)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.length = 0, self.np_random.integers(5, 13)
        return self.draw(self.observation_space), self.info()

    def info(self):
        return {"action_mask": np.arange(3) != self.time % 3} if self.masked else {}

    def compute_reward(self, achieved, desired, info):
        return -np.linalg.norm(achieved - desired, axis=-1)

    def step(self, action):
        assert self.action_space.contains(action) and not (self.masked and action == self.time % 3)
        self.time += 1
        seen = self.draw(self.observation_space)
        reward = self.np_random.normal()
        if isinstance(seen, dict):
            reward = self.compute_reward(seen["achieved_goal"], seen["desired_goal"], {})
        return seen, float(reward), False, self.time == self.length, self.info()
