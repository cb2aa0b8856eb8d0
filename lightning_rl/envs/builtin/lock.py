"""A task with grades, each of which has something of its own to learn."""

from typing import Any

import gymnasium as gym
import numpy as np

DIGITS = 3


class Lock(gym.Env):
    """A combination lock: entering the last `length` digits of a fixed code has a reward of 1.

    A wrong digit starts the entry again. The observation is the position in the code, and there are three
    digits to choose from. `length` and `jammed` are attributes for a task to `set`: `length` is `size` at
    first, and a `jammed` lock never opens.

    Args:
        size: The number of digits in the whole code.
    """

    action_space = gym.spaces.Discrete(DIGITS)

    def __init__(self, size: int = 24) -> None:
        self.code = np.random.default_rng(0).integers(DIGITS, size=size).tolist()
        self.observation_space = gym.spaces.Discrete(size + 1)
        self.length, self.jammed = size, False

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict[str, Any]]:
        if not (isinstance(self.length, int) and 1 <= self.length <= len(self.code)):
            raise ValueError(f"length must be a whole number from 1 to {len(self.code)}, not {self.length}")
        self._start = self._place = len(self.code) - self.length
        return self._place, {}

    def step(self, action: Any) -> tuple[int, float, bool, bool, dict[str, Any]]:
        right = action == self.code[self._place] and not self.jammed
        self._place = self._place + 1 if right else self._start
        opened = self._place == len(self.code)
        return self._place, float(opened), opened, False, {}
