"""Gymnasium's side of the contract: arrays become tensors that share their memory, and back."""

import abc
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.vector import VectorEnv

from lightning_rl.envs.batch import EnvBatch, Step
from lightning_rl.envs.reading import FAULTS, Arrays, EnvironmentFault, check_masks, check_values, fault_from
from lightning_rl.spaces import MASK, Spaces

if TYPE_CHECKING:
    from torch import Tensor


class GymnasiumBatch(EnvBatch):
    """A subclass steps a vector environment, or its copies, in NumPy."""

    def __init__(self, vector: VectorEnv, spaces: Spaces) -> None:
        from torch import from_numpy  # Not at the top, since worker processes import the subclasses' modules.

        self.vector, self.spaces, self.num_envs = vector, spaces, vector.num_envs
        self.frames_per_second = vector.metadata.get("render_fps") or self.frames_per_second
        self._tensor, self._all = from_numpy, np.ones(self.num_envs, bool)
        #: Which copies are at an episode's start, and which will spend the next step on a reset.
        self._first, self._resetting = self._all, ~self._all
        self._none = ~self._all
        #: `terminated`, `truncated`, `valid` and `first` of most steps. Sharing them saves 5% of a small one.
        self._uneventful = tuple(map(from_numpy, (self._none, self._none, self._all, self._none)))

    @abc.abstractmethod
    def _begin(self, seed: int) -> Arrays: ...

    @abc.abstractmethod
    def _advance(self, action: Any) -> Step[np.ndarray]: ...

    def reset(self, seed: int) -> dict[str, "Tensor"]:
        self._seed, self._first, self._resetting = seed, self._all, ~self._all
        try:
            return self._checked(self._begin(seed))
        except FAULTS as error:
            raise fault_from(error) from error

    def step(self, action: Sequence["Tensor"]) -> Step["Tensor"]:
        try:
            step = self._advance(self.spaces.action.unflatten([part.numpy() for part in action]))
            obs = next_obs = self._checked(step.obs)
            if step.next_obs is not step.obs:
                check_values(self.spaces, step.next_obs)
                next_obs = self._tensors(step.next_obs)
        except (EOFError, ConnectionError) as error:
            raise EnvironmentFault(f"a process or connection that it needs died ({error!r})") from error
        except FAULTS as error:
            raise fault_from(error) from error
        self._first, logs = step.first, self._tensors(step.logs) if step.logs else {}
        reward, (terminated, truncated, valid, first) = self._tensor(step.reward), self._uneventful
        if step.first is not self._none:
            terminated, truncated, valid, first = map(self._tensor, (*step[2:5], step.first))
        unseen = None if step.unseen is None else self._tensor(step.unseen)
        return Step(next_obs, reward, terminated, truncated, valid, obs, first, logs, step.reasons, unseen)

    def _tensors(self, arrays: Arrays) -> dict[str, "Tensor"]:
        return {name: self._tensor(array) for name, array in arrays.items()}

    def _checked(self, obs: Arrays) -> dict[str, "Tensor"]:
        """Observations that will be acted on."""
        check_values(self.spaces, obs)
        if self.spaces.masked:
            check_masks(self.spaces, obs[MASK], ~self._resetting)
        return self._tensors(obs)

    def render(self) -> Any:
        frames = self.vector.render()
        return None if frames is None else frames[0]

    def close(self) -> None:
        self.vector.close()
