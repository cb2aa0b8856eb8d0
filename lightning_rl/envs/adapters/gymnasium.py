"""A Gymnasium vector environment in any autoreset mode, behind one way of stepping."""

from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from lightning_rl.envs.positions import POSITION, coordinates
from lightning_rl.envs.reading import (
    END_REASON,
    LOG_PREFIX,
    Arrays,
    EnvironmentFault,
    check_all,
    check_masks,
    check_values,
    fault_from,
)
from lightning_rl.envs.seeding import derive_seed
from lightning_rl.spaces import MASK, Spaces


class Step(NamedTuple):
    """One step of every copy. `next_obs` is the true successor, also where an episode ended."""

    next_obs: Arrays
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    valid: np.ndarray
    #: The `log/…` values, NaN where a copy gave none, and the copies' own end reasons.
    logs: Arrays
    reasons: dict[int, str]


class EnvBatch:
    """Steps all copies. `obs` is what to act on next, and `first` says where that begins an episode."""

    #: Whether it has `assign`, which needs single environments.
    takes_tasks = False

    def __init__(self, vector: VectorEnv, spaces: Spaces) -> None:
        self.vector, self.spaces, self.num_envs = vector, spaces, vector.num_envs
        self.mode = AutoresetMode(vector.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self.steps_every_copy = self.mode != AutoresetMode.NEXT_STEP
        self.obs: Arrays = {}
        self.first = np.ones(self.num_envs, bool)
        self._all = np.ones(self.num_envs, bool)
        self._resetting = ~self._all
        self._seed = 0

    def reset(self, seed: int) -> None:
        self._seed = seed
        self.first, self._resetting = self._all, ~self._all
        try:
            self._adopt(self._begin(seed))
        except Exception as error:
            raise fault_from(error) from error

    def _begin(self, seed: int) -> Arrays:
        return self._read(*self.vector.reset(seed=seed))

    def step(self, action: list[np.ndarray]) -> Step:
        try:
            return self._step(self.spaces.action.unflatten(action))
        except (EOFError, ConnectionError) as error:
            raise EnvironmentFault(f"a process or connection that it needs died ({error!r})") from error
        except Exception as error:
            raise fault_from(error) from error

    def _step(self, action: Any) -> Step:
        observation, reward, terminated, truncated, info = self.vector.step(action)
        owed = self.mode == AutoresetMode.SAME_STEP or not np.all(terminated)
        next_obs = obs = self._read(observation, info, owed)
        reward, terminated, truncated = (
            np.array(reward, float),
            np.array(terminated, bool),
            np.array(truncated, bool),
        )
        check_all(np.isfinite(reward), reward, "reward")
        done, valid = terminated | truncated, self._all
        logs, reasons = self._reports(info) if info else ({}, {})
        self.first = done
        if self.mode == AutoresetMode.NEXT_STEP:
            # A copy that ended last time spent this step on its reset.
            valid, self.first, self._resetting = ~self._resetting, self._resetting, done
            truncated = truncated | ~valid
        elif done.any():
            if self.mode == AutoresetMode.SAME_STEP:
                next_obs = {name: array.copy() for name, array in obs.items()}
                for index in np.flatnonzero(done):
                    for name, array in self._read_final(info, index).items():
                        next_obs[name][index] = array
                final_logs, final_reasons = self._reports(info.get("final_info", {}))
                for key, values in final_logs.items():
                    logs[key] = np.where(done, values, logs.get(key, np.nan))
                reasons |= final_reasons
            else:
                fresh = self._read(*self.vector.reset(options={"reset_mask": done.copy()}))
                obs = {name: array.copy() for name, array in obs.items()}
                for name, array in fresh.items():
                    obs[name][done] = array[done]
            check_values(self.spaces, next_obs)
        self._adopt(obs)
        return Step(next_obs, reward, terminated, truncated, valid, logs, reasons)

    def _adopt(self, obs: Arrays) -> None:
        check_values(self.spaces, obs)
        if self.spaces.masked:
            check_masks(self.spaces, obs[MASK], ~self._resetting)
        self.obs = obs

    def _read(self, observation: Any, info: dict[str, Any], owed: bool = True) -> Arrays:
        """`owed` is whether an action follows, and so whether a mask must be given."""
        raise NotImplementedError

    def _read_final(self, info: dict[str, Any], index: Any) -> Arrays:
        """One copy's last observation, from the step on which it was reset."""
        raise NotImplementedError

    def _reports(self, info: dict[str, Any]) -> tuple[Arrays, dict[int, str]]:
        logs, reasons = {}, {}
        for key, values in info.items():
            if key == END_REASON:
                given = np.flatnonzero(info.get(f"_{key}", self._all))
                reasons = {int(index): str(values[index]) for index in given if values[index]}
            elif key == POSITION:
                for name, column in coordinates(values, (self.num_envs,)).items():
                    logs[name] = np.where(info.get(f"_{key}", True), column, np.nan)
            elif isinstance(key, str) and key.startswith(LOG_PREFIX) and np.shape(values) == (self.num_envs,):
                logs[key] = np.where(info.get(f"_{key}", True), values, np.nan).astype(float)
        return logs, reasons

    def render(self) -> Any:
        """The first copy's picture."""
        frames = self.vector.render()
        return None if frames is None else frames[0]

    def state_dict(self) -> dict[str, Any]:
        return {"seed": self._seed}

    def load_state_dict(self, state: dict[str, Any]) -> np.ndarray:
        """Restore the simulators, and return which copies had to begin a new episode instead.

        A native vector environment cannot replay one copy's episode, so all of them do.
        """
        self.reset(derive_seed(state["seed"]))
        return self._all

    def close(self) -> None:
        self.vector.close()
