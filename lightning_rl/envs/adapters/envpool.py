"""EnvPool's C++ simulators as a Gymnasium vector environment."""

import ctypes.util
import functools
import sys
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.wrappers.vector import TransformReward

from lightning_rl.envs.remarks import PER_LIFE
from lightning_rl.errors import ConfigError, missing_extra, notice_once


@functools.cache
def _load_egl() -> bool:
    """Whether EnvPool's MuJoCo can render. It ends the process unless EGL was loaded before EnvPool was."""
    if sys.platform != "linux":
        return True
    if "envpool" not in sys.modules and (name := ctypes.util.find_library("EGL")):
        ctypes.CDLL(name, ctypes.RTLD_GLOBAL)
    return hasattr(ctypes.CDLL(None), "eglGetProcAddress")


def make_pool(env_id: str, num_envs: int, /, **kwargs: Any) -> VectorEnv:
    if kwargs.get("episodic_life"):
        notice_once(PER_LIFE)
    # Clipped as EnvPool would, but in a wrapper, beneath which the game's score can be read.
    clip = kwargs.pop("reward_clip", False)
    pool = EnvPoolVector(env_id, num_envs, **kwargs)
    return TransformReward(pool, np.sign) if clip else pool


class EnvPoolVector(VectorEnv):
    """A pool takes its seed when it is made, so a seeded reset makes a new one."""

    def __init__(self, env_id: str, num_envs: int, **kwargs: Any) -> None:
        self._id, self._kwargs, self.num_envs = env_id, kwargs, num_envs
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self._pool = self._make(0)
        self.render_mode = kwargs.get("render_mode")
        self.single_observation_space = self._pool.observation_space
        self.single_action_space = self._pool.action_space

    def _make(self, seed: int) -> Any:
        _load_egl()
        try:
            import envpool
        except ImportError:
            raise missing_extra("--data.vectorization envpool", "envpool") from None
        return envpool.make(self._id, "gymnasium", num_envs=self.num_envs, seed=seed % 2**30, **self._kwargs)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self._pool.close()
            del self._pool  # Which frees it, before the next takes as much.
            self._pool = self._make(seed)
        return self._pool.reset()

    def step(self, actions: Any) -> Any:
        return self._pool.step(actions)

    def render(self) -> Any:
        if not _load_egl() and "mujoco" in str(type(self._pool).__mro__):
            raise ConfigError(
                "EnvPool's MuJoCo tasks need EGL (apt-get install libegl1 libgl1-mesa-dri), and code of your "
                "own must not import envpool before the run does."
            )
        return self._pool.render()

    def close_extras(self, **kwargs: Any) -> None:
        self._pool.close()
