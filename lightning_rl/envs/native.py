"""A registered environment in its own vector form."""

from typing import Any

import gymnasium as gym
from gymnasium.vector import VectorEnv

from lightning_rl.errors import ConfigError


def make_native(env_id: str, num_envs: int, /, **kwargs: Any) -> VectorEnv:
    spec = gym.spec(env_id)
    if spec.vector_entry_point is None:
        raise ConfigError(f"{env_id} has no native vector form. Use --data.vectorization in_process.")
    if not (str(spec.vector_entry_point).startswith("ale_py.") and kwargs.get("reward_clipping", True)):
        return gym.make_vec(env_id, num_envs, "vector_entry_point", **kwargs)
    # Clipped as ALE would, but in a wrapper, beneath which the game's score can be read.
    kwargs["reward_clipping"] = False
    return gym.wrappers.vector.ClipReward(
        gym.make_vec(env_id, num_envs, "vector_entry_point", **kwargs), -1, 1
    )
