"""Wrappers that the bundled presets use."""

from typing import Any

import gymnasium as gym
import numpy as np

from lightning_rl.envs.positions import POSITION


class MiniGridSymbols(gym.ObservationWrapper):
    """Gives MiniGrid's view as a `MultiDiscrete` of object types, colours and door states.

    MiniGrid's own space declares those small codes as pixels from 0 to 255.

    Args:
        env: The MiniGrid environment to wrap.
    """

    # Object types, colours and door states.
    COUNTS = (11, 6, 3)

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        shape = env.observation_space["image"].shape  # type: ignore[index]
        self.observation_space = gym.spaces.MultiDiscrete(np.broadcast_to(self.COUNTS, shape), np.uint8)

    def observation(self, observation: Any) -> np.ndarray:
        return observation["image"]


class Position(gym.Wrapper):
    """Reports the agent's position as `info["position"]`, which --coverage.enabled reads.

    Args:
        env: The environment to wrap.
        x: Where the first coordinate comes from: a key of `info`, or an index into the observation.
        y: The same for the second coordinate.
    """

    def __init__(self, env: gym.Env, x: str | int, y: str | int) -> None:
        super().__init__(env)
        self.sources = (x, y)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        position = [float(info[at] if isinstance(at, str) else observation[at]) for at in self.sources]
        return observation, reward, terminated, truncated, info | {POSITION: position}


class Permute(gym.ObservationWrapper):
    """Reorders the entries of a vector observation, which gives the same problem with other optimal weights.

    Args:
        env: The environment to wrap. Its observation must be a `Box` with one axis.
        order: For each entry of the new observation, its index in the original one.
    """

    def __init__(self, env: gym.Env, order: list[int]) -> None:
        super().__init__(env)
        space = env.observation_space
        if (
            not isinstance(space, gym.spaces.Box)
            or (len(order),) != space.shape
            or set(order) != set(range(len(order)))
        ):
            raise ValueError(f"{order} is not an order of the entries of {space}")
        self.order = np.array(order)
        self.observation_space = gym.spaces.Box(space.low[order], space.high[order], dtype=space.dtype.type)

    def observation(self, observation: Any) -> np.ndarray:
        return observation[self.order]
