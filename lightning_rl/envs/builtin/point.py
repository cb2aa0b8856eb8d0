"""A family of tasks that only their rewards tell apart."""

from typing import Any

import gymnasium as gym
import numpy as np

SPEED = 0.2


class Point(gym.Env):
    """A point in a square must move to a hidden goal on the unit circle.

    It starts anywhere, observes its position and chooses its velocity. The reward is minus its distance from
    the goal.

    Args:
        angle: The goal's position on the circle, in degrees.
    """

    observation_space = gym.spaces.Box(-1.5, 1.5, (2,))
    action_space = gym.spaces.Box(-1, 1, (2,))

    def __init__(self, angle: float = 0.0) -> None:
        self.angle = angle

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._goal = np.array([np.cos(np.radians(self.angle)), np.sin(np.radians(self.angle))])
        self._place = self.np_random.uniform(-1, 1, 2)
        return self._place.astype(np.float32), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self._place = (self._place + SPEED * np.clip(action, -1, 1)).clip(-1.5, 1.5)
        return self._place.astype(np.float32), -float(np.hypot(*(self._place - self._goal))), False, False, {}
