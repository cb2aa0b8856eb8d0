"""Shared by the tests of observation groups and of distillation."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

ENV = "tests.support.groups:Grouped"
ACTIONS = {"box": spaces.Box(-1, 1, (2,)), "discrete": spaces.Discrete(3), "masked": spaces.Discrete(3)}


class Grouped(gym.Env):
    """Shows noise under each key, about 100 times the key's place. The second begins with the reward."""

    def __init__(self, keys=("seen", "secret"), actions="box"):
        self.parts = {key: spaces.Box(-np.inf, np.inf, (2 + place,)) for place, key in enumerate(keys)}
        self.masked, self.action_space = actions == "masked", ACTIONS[actions]
        mask = {"action_mask": spaces.MultiBinary(3)} if self.masked else {}
        self.observation_space = spaces.Dict(self.parts | mask)

    def draw(self):
        self.noise = [self.np_random.normal(size=part.shape) for part in self.parts.values()]
        seen = {key: np.float32(100 * at + self.noise[at]) for at, key in enumerate(self.parts)}
        return seen | ({"action_mask": np.int8(np.arange(3) != self.time % 3)} if self.masked else {})

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.draw(), {}

    def step(self, action):
        assert not (self.masked and action == self.time % 3)
        reward, self.time = float(self.noise[:2][-1][0]), self.time + 1
        return self.draw(), reward, self.time == 6, False, {}


def observations(count=32, **options):
    """A batch of first observations."""
    env = Grouped(**options)
    rows = [env.reset(seed=seed)[0] for seed in range(count)]
    return {key: np.stack([row[key] for row in rows]) for key in rows[0]}
