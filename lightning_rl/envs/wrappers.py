"""Wrappers that the bundled presets use."""

from typing import Any

import gymnasium as gym
import numpy as np


class MiniGridSymbols(gym.ObservationWrapper):
    """MiniGrid's view as categories. Its space calls them pixels from 0 to 255, but they are small codes."""

    # Object types, colours and door states.
    COUNTS = (11, 6, 3)

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        shape = env.observation_space["image"].shape  # type: ignore[index]
        self.observation_space = gym.spaces.MultiDiscrete(np.broadcast_to(self.COUNTS, shape), np.uint8)

    def observation(self, observation: Any) -> np.ndarray:
        return observation["image"]
