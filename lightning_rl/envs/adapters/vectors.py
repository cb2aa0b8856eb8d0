"""A vector environment that is stepped whole: the user's own class, or one under vector wrappers."""

from collections.abc import Callable
from operator import itemgetter
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from lightning_utilities import apply_to_collection

from lightning_rl.envs.adapters.autoreset import VectorStepping
from lightning_rl.envs.adapters.reset_modes import final_key
from lightning_rl.envs.adapters.workers import in_each
from lightning_rl.envs.batch import Step
from lightning_rl.envs.infos import Patterns
from lightning_rl.envs.reading import (
    LATE_MASK,
    Arrays,
    EnvironmentFault,
    mask_method,
    read_mask,
    read_observation,
)
from lightning_rl.envs.remarks import remarks_on
from lightning_rl.envs.scores import INNERMOST, SCORE, ScoreKeeper, wrappers_of
from lightning_rl.envs.seeding import GLOBALS, derive_seed, seed_globals, seed_spaces
from lightning_rl.spaces import MASK, Spaces


def copies_within(vector: VectorEnv) -> SyncVectorEnv | AsyncVectorEnv | None:
    return inner if isinstance(inner := vector.unwrapped, SyncVectorEnv | AsyncVectorEnv) else None


def remarks_within(env: Any) -> list[str]:
    """`remarks_on` an environment, and on the copies of one that has any."""
    each = [] if (copies := copies_within(env)) is None else in_each(copies, remarks_on)
    return remarks_on(env) + [remark for own in each for remark in own]


def vector_mask_method(vector: VectorEnv) -> Callable[[], Any] | None:
    """A function that gives the `action_masks` of a vector environment, or else of its copies."""
    for layer in (*wrappers_of(vector), vector.unwrapped):
        if hasattr(layer, "action_masks"):
            return lambda: found() if callable(found := layer.action_masks) else found
    if (copies := copies_within(vector)) is not None and any(in_each(copies, _has_mask)):
        return lambda: in_each(copies, _mask)
    return None


class WholeVector(VectorStepping):
    not_restorable = "a native vector environment cannot replay one copy's episode"

    def __init__(
        self,
        vector: VectorEnv,
        spaces: Spaces,
        raw_returns: bool | None,
        info_keys: Patterns,
        mode: AutoresetMode,
    ) -> None:
        super().__init__(vector, spaces, info_keys, mode)
        self._mask_method = vector_mask_method(vector) if spaces.masked else None
        self._keeper = ScoreKeeper(vector, raw_returns)
        self._copies = copies_within(vector)
        self._copies_keep = self._copies is not None and any(in_each(self._copies, _keep, raw_returns))

    def _begin(self, seed: int) -> Arrays:
        if self._copies is not None:
            self._copies.set_attr("lightning_rl_seed", [seed + place for place in range(self.num_envs)])
            in_each(self._copies, _seed, isinstance(self._copies, AsyncVectorEnv))
        obs = super()._begin(seed)
        self._scores()
        return obs

    def _advance(self, action: Any) -> Step[np.ndarray]:
        step = super()._advance(action)
        step.logs.update(self._scores())
        return step

    def _scores(self) -> Arrays:
        scores = self._keeper.take()
        if self._copies is not None and self._copies_keep:
            each = in_each(self._copies, _take)
            for key in (SCORE, INNERMOST):
                if any(key in taken for taken in each):
                    scores.pop(INNERMOST, None)  # It was heard above the copies' own wrappers.
                    scores[key] = np.array([taken.get(key, np.nan) for taken in each])
        return scores

    def _read(self, observation: Any, info: dict[str, Any], owed: bool = True) -> Arrays:
        spaces, batch = self.spaces, (self.num_envs,)
        if spaces.expects_no_mask and MASK in info:
            raise EnvironmentFault(LATE_MASK)
        mask = self._mask_method() if self._mask_method else info.get(MASK)
        if mask is None and not owed:
            mask = np.ones((*batch, sum(spaces.choices)), bool)
        return read_observation(spaces, observation, mask, batch)

    def _read_final(self, info: dict[str, Any], index: int) -> Arrays:
        """It is too late to ask the copy for its last mask, so unless `info` has that, all is allowed."""
        spaces, given = self.spaces, info.get("final_info", {})
        final = info[final_key(info) or ""]
        # Gymnasium lists an observation for each copy. Others give a batch.
        own = (
            apply_to_collection(final, np.ndarray, itemgetter(index))
            if isinstance(final, dict)
            else final[index]
        )
        arrays = read_observation(spaces, own, np.ones(sum(spaces.choices), bool))
        if (
            spaces.masked
            and not spaces.mask_leaves
            and MASK in given
            and given.get(f"_{MASK}", self._all)[index]
        ):
            arrays[MASK] = read_mask(spaces, given[MASK], (self.num_envs,))[index]
        return arrays


# The rest runs where each copy lives.


def _has_mask(env: Any) -> bool:
    return mask_method(env) is not None


def _mask(env: Any) -> Any:
    return (method := mask_method(env)) and method()


def _seed(env: Any, own_process: bool) -> None:
    seed_spaces(env, seed := env.get_wrapper_attr("lightning_rl_seed"))
    if own_process:
        seed_globals(derive_seed(seed, GLOBALS))


def _keep(env: Any, raw_returns: bool | None) -> bool:
    env.lightning_rl_keeper = ScoreKeeper(env, raw_returns)
    return bool(env.lightning_rl_keeper)


def _take(env: Any) -> dict[str, Any]:
    return env.lightning_rl_keeper.take()
