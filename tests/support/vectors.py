"""Shared by the tests of vector environments."""

import gymnasium as gym
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper

from tests.support.envs import Counter


class Copying(gym.ObservationWrapper):
    def observation(self, observation):
        return observation.copy()


def vector(mode):
    """Wrapped, so that it is stepped as a native vector environment and not rebuilt from its parts."""
    return lambda: VectorWrapper(
        SyncVectorEnv([lambda: Copying(Counter())] * 3, copy=False, autoreset_mode=mode)
    )


VECTORS = {mode.name.lower(): vector(mode) for mode in AutoresetMode}
