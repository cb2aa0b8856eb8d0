"""A wrapper that makes any vector task partly observed, with the groups `policy` and `critic`."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np


class Hidden(gym.ObservationWrapper):
    """`policy` is the entries at `seen`, plus Gaussian noise of spread `noise`. `critic` is all, and true."""

    def __init__(self, env: gym.Env, seen: Sequence[int], noise: float = 0.0) -> None:
        super().__init__(env)
        self.seen, self.noise = list(seen), noise
        part = gym.spaces.Box(-np.inf, np.inf, (len(seen),))
        self.observation_space = gym.spaces.Dict(policy=part, critic=env.observation_space)

    def observation(self, observation: Any) -> dict[str, np.ndarray]:
        measured = self.np_random.normal(observation[self.seen], self.noise)
        return {"policy": measured.astype(np.float32), "critic": observation}
