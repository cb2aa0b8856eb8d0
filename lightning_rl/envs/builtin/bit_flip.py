"""A goal task that chance almost never solves (Andrychowicz et al., arXiv 1707.01495)."""

from typing import Any

import gymnasium as gym
import numpy as np

from lightning_rl.errors import ConfigError


class BitFlip(gym.Env):
    """A goal environment in which each action flips one bit, until all bits match the goal.

    Each step has a reward of −1 until they do. An episode has at most one step for each bit.

    Args:
        bits: The number of bits.
    """

    def __init__(self, bits: int = 15) -> None:
        if not isinstance(bits, int) or bits < 1:
            raise ConfigError(f"BitFlip's bits must be a whole number of at least 1, but is {bits}.")
        self.bits, word = bits, gym.spaces.MultiBinary(bits)
        self.observation_space = gym.spaces.Dict(achieved_goal=word, desired_goal=word)
        self.action_space = gym.spaces.Discrete(bits)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.time = 0
        self.word = self.goal = self.np_random.integers(2, size=self.bits, dtype=np.int8)
        while (self.word == self.goal).all():
            self.word = self.np_random.integers(2, size=self.bits, dtype=np.int8)
        return self._observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.word[action] ^= 1
        self.time += 1
        solved = bool(self.compute_terminated(self.word, self.goal, {}))
        late = self.time >= self.bits and not solved
        return self._observe(), solved - 1.0, solved, late, {"log/success": solved} if solved or late else {}

    def compute_terminated(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> Any:
        return (achieved_goal == desired_goal).all(-1)

    def compute_reward(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> Any:
        return self.compute_terminated(achieved_goal, desired_goal, info) - 1.0

    def _observe(self) -> dict[str, np.ndarray]:
        return {"achieved_goal": self.word.copy(), "desired_goal": self.goal.copy()}
