"""Goal environments whose rewards can be worked out on paper."""

import gymnasium as gym
import numpy as np


class Road(gym.Env):
    """Drives from 0 to 4, and is asked for 10. A step pays minus the distance, and −5 for a hole at 2."""

    place = gym.spaces.Box(0, 10, (1,))
    observation_space = gym.spaces.Dict(achieved_goal=place, desired_goal=place)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.at = 0
        return self._observe(), {}

    def _observe(self):
        return {"achieved_goal": np.float32([self.at]), "desired_goal": np.float32([10])}

    def step(self, action):
        self.at += 1
        info = {"road": {"toll": np.array([self.at, 1.0])}, "name": "A1"} | (
            {"wet": True} if self.at == 3 else {}
        )
        reward = self.compute_reward(np.float32([self.at]), np.float32([10]), info) - 5 * (self.at == 2)
        return self._observe(), float(reward), False, self.at == 4, info

    def compute_reward(self, achieved, desired, info):
        return -abs(achieved - desired)[..., 0]


class TollRoad(Road):
    """The distance costs its place's number times as much, and twice that where it is wet."""

    def compute_reward(self, achieved, desired, info):
        wet = info.get("wet", False)
        return super().compute_reward(achieved, desired, info) * info["road"]["toll"][0] * (1 + wet)
