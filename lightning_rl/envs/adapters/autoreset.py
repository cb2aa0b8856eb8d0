"""Stepping a Gymnasium vector environment in any autoreset mode."""

from functools import partial
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from lightning_rl.envs.adapters.gymnasium import GymnasiumBatch
from lightning_rl.envs.adapters.reset_modes import final_key
from lightning_rl.envs.batch import Step
from lightning_rl.envs.infos import Patterns, batch_reports, with_final
from lightning_rl.envs.reading import Arrays, check_all
from lightning_rl.spaces import Spaces


class VectorStepping(GymnasiumBatch):
    def __init__(
        self,
        vector: VectorEnv,
        spaces: Spaces,
        info_keys: Patterns = (),
        mode: AutoresetMode = AutoresetMode.SAME_STEP,
    ) -> None:
        super().__init__(vector, spaces)
        self._reports = partial(batch_reports, count=self.num_envs, patterns=info_keys)
        self.mode, self.always_valid = mode, mode != AutoresetMode.NEXT_STEP

    def _begin(self, seed: int) -> Arrays:
        return self._read(*self.vector.reset(seed=seed))

    def _advance(self, action: Any) -> Step[np.ndarray]:
        observation, reward, terminated, truncated, info = self.vector.step(action)
        owed = self.mode == AutoresetMode.SAME_STEP or not np.all(terminated)
        next_obs = obs = self._read(observation, info, owed)
        reward = np.array(reward, float)
        terminated, truncated = np.array(terminated, bool), np.array(truncated, bool)
        check_all(np.isfinite(reward), reward, "reward")
        done, valid = terminated | truncated, self._all
        logs, reasons = self._reports(info) if info else ({}, {})
        first, unseen = done, None
        if self.mode == AutoresetMode.NEXT_STEP:
            # A copy that ended last time spent this step on its reset.
            valid, first, self._resetting = ~self._resetting, self._resetting, done
            truncated = truncated | ~valid
        elif done.any():
            if self.mode == AutoresetMode.SAME_STEP:
                next_obs = {name: array.copy() for name, array in obs.items()}
                unseen = None if final_key(info) else done
                for index in np.flatnonzero(done).tolist() if unseen is None else ():
                    for name, array in self._read_final(info, index).items():
                        next_obs[name][index] = array
                if "final_info" in info:
                    final_logs, final_reasons = self._reports(info["final_info"])
                    logs, reasons = with_final(logs, final_logs, done), reasons | final_reasons
            else:
                fresh = self._read(*self.vector.reset(options={"reset_mask": done.copy()}))
                obs = {name: array.copy() for name, array in obs.items()}
                for name, array in fresh.items():
                    obs[name][done] = array[done]
        return Step(next_obs, reward, terminated, truncated, valid, obs, first, logs, reasons, unseen)

    def _read(self, observation: Any, info: dict[str, Any], owed: bool = True) -> Arrays:
        """`owed` is whether an action follows, and so whether a mask must be given."""
        raise NotImplementedError

    def _read_final(self, info: dict[str, Any], index: int) -> Arrays:
        """One copy's last observation, from the step on which it was reset."""
        raise NotImplementedError
