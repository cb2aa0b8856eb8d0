"""EnvPool's C++ simulators as a Gymnasium vector environment."""

from typing import Any

from gymnasium.vector import AutoresetMode, VectorEnv

from lightning_rl.errors import missing_extra


class EnvPoolVector(VectorEnv):
    """A pool takes its seed when it is made, so a seeded reset makes a new one."""

    def __init__(self, env_id: str, num_envs: int, **kwargs: Any) -> None:
        self._id, self._kwargs, self.num_envs = env_id, kwargs, num_envs
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self._pool = self._make(0)
        self.single_observation_space = self._pool.observation_space
        self.single_action_space = self._pool.action_space

    def _make(self, seed: int) -> Any:
        try:
            import envpool
        except ImportError:
            raise missing_extra("--data.vectorization envpool", "envpool") from None
        return envpool.make(self._id, "gymnasium", num_envs=self.num_envs, seed=seed % 2**30, **self._kwargs)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self._pool.close()
            self._pool = self._make(seed)
        return self._pool.reset()

    def step(self, actions: Any) -> Any:
        return self._pool.step(actions)

    def close_extras(self, **kwargs: Any) -> None:
        self._pool.close()
