"""Batches whose tensors stay where the simulator made them: no step reads a value back or visits a row."""

import abc
import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_rl.envs.batch import EnvBatch, Restored, Step
from lightning_rl.envs.infos import SUCCESS, SUCCESS_KEYS, chosen
from lightning_rl.envs.making import release
from lightning_rl.envs.reading import FAULTS, LOG_PREFIX, EnvironmentFault, fault_from, split_observation
from lightning_rl.envs.simulator_state import pack_state, unpack_state
from lightning_rl.envs.source import EnvSource
from lightning_rl.errors import ConfigError, notice_once
from lightning_rl.functional.tensors import Observation, move, torch_dtype
from lightning_rl.spaces import MASK, Spaces, label


def innermost(env: Any) -> Any:
    return getattr(env, "unwrapped", env)


def holder_of(env: Any, *names: str) -> Any:
    """The environment or the one inside it, whichever has these attributes; else None."""
    return next((x for x in (env, innermost(env)) if all(hasattr(x, name) for name in names)), None)


class TensorBatch(EnvBatch):
    """A subclass resets and steps one family of simulators. Their buffers are reused, so all is copied."""

    resident = True

    def __init__(self, env: Any, source: EnvSource, spaces: Spaces, rows: Tensor) -> None:
        """`rows` is any tensor of the simulator's that has a row for each copy."""
        self.env, self.spaces, self.num_envs, self.device = env, spaces, len(rows), rows.device
        self._patterns, self._random_ages = tuple(source.info_keys), source.random_ages
        self._dtypes = {leaf.name: torch_dtype(leaf.stored_dtype) for leaf in spaces.inputs}
        self._all = torch.ones(self.num_envs, dtype=torch.bool, device=self.device)
        #: Which rows are at an episode's start, and which will spend the next step on a reset.
        self._first, self._resetting = self._all, ~self._all
        self._keeper = self._find_keeper()
        if self._keeper is None:
            self.not_restorable = "the simulator has no state_dict and load_state_dict"
        if spaces.masked:
            if not spaces.mask_leaves:
                raise ConfigError(f"A batched simulator must give its mask as {label((MASK,))}.")
            self._mask_sources = torch.as_tensor(spaces.mask_sources, device=self.device)

    def _find_keeper(self) -> Any:
        keeper = holder_of(self.env, "state_dict", "load_state_dict")
        # Every module inherits the two methods, also one that keeps nothing in them.
        return None if isinstance(keeper, torch.nn.Module) and not keeper.state_dict() else keeper

    @abc.abstractmethod
    def _begin(self, seed: int) -> Any:
        """The first observation, in the simulator's own form."""

    @abc.abstractmethod
    def _advance(self, action: Any) -> Step[Tensor]: ...

    @torch.no_grad()
    def reset(self, seed: int) -> Observation:
        self._seed, self._resetting, self.midway = seed, ~self._all, None
        try:
            self._obs, self._first = self._read(self._begin(seed)), self._all
        except FAULTS as error:
            raise fault_from(error) from error
        return self._obs

    def step(self, action: Sequence[Tensor]) -> Step[Tensor]:
        try:
            step = self._advance(self.spaces.action.unflatten(action))
        except FAULTS as error:
            raise fault_from(error) from error
        self._obs, self._first = step.obs, step.first
        return step

    def stagger(self, seed: int) -> None:
        if not self._random_ages:
            return
        if (holder := holder_of(self.env, "episode_length_buf", "max_episode_length")) is None:
            notice_once("--data.random_ages needs the simulator's episode_length_buf, and it has none.")
            return
        shares = torch.rand(self.num_envs, generator=torch.Generator().manual_seed(seed)).to(self.device)
        ages = holder.episode_length_buf
        ages.copy_((shares * holder.max_episode_length).floor())
        self.midway = (ages > 0).to(self.device)

    def _read(self, observation: Any) -> Observation:
        parts, count, obs = split_observation(self.spaces.observation, observation), self.num_envs, {}
        for leaf in self.spaces.inputs:
            part, shape = torch.as_tensor(parts[leaf.name]), (count, *leaf.shape)
            if part.shape != shape and not (leaf.size == 1 and part.numel() == count):
                raise EnvironmentFault(f"{label(leaf.path)} has shape {tuple(part.shape)}, and not {shape}")
            obs[leaf.name] = part.detach().reshape(shape).to(self.device, self._dtypes[leaf.name], copy=True)
        if self.spaces.masked:
            given = [parts[leaf.name].reshape(count, -1).bool() for leaf in self.spaces.mask_leaves]
            obs[MASK] = torch.cat([*given, self._all[:, None]], 1)[:, self._mask_sources]
        return obs

    def _column(self, values: Any, what: str, dtype: torch.dtype) -> Tensor:
        if (column := torch.as_tensor(values)).numel() != self.num_envs:
            raise EnvironmentFault(f"its {what} has shape {tuple(column.shape)}, for {self.num_envs} copies")
        return column.detach().reshape(-1).to(self.device, dtype, copy=True)

    def _logs(self, info: Mapping[Any, Any]) -> dict[str, Tensor]:
        """The entries with a number for each copy that any environment's `info` would have logged."""
        asked = chosen(info, self._patterns) if self._patterns else ()
        found = [(name, holder[key]) for name, holder, key in asked]
        found += [(SUCCESS, info[key]) for key in SUCCESS_KEYS if key in info][:1]
        found += [(key, x) for key, x in info.items() if isinstance(key, str) and key.startswith(LOG_PREFIX)]
        return {
            name: self._column(x, name, torch.float64)
            for name, x in found
            if isinstance(x, Tensor) and x.shape[:1] == (x.numel(),) == (self.num_envs,)
        }

    def _reports(self, entries: object) -> dict[str, Tensor | float]:
        """The simulator's own log: numbers about the whole batch. Of a tensor, the mean counts."""
        reports: dict[str, Tensor | float] = {}
        for name, value in entries.items() if isinstance(entries, Mapping) else ():
            if isinstance(value, Tensor):
                reports[str(name).strip("/")] = value.detach().float().mean()
            elif math.prod(getattr(value, "shape", ())) == 1 and hasattr(value, "__float__"):
                reports[str(name).strip("/")] = float(value)
        return reports

    def state_dict(self) -> dict[str, Any]:
        if self._keeper is None:
            return super().state_dict()
        try:
            own = pack_state(self._keeper.state_dict())
        except FAULTS as error:
            raise EnvironmentFault(f"The simulator cannot be saved: {fault_from(error)}.") from error
        ours = {"obs": self._obs, "first": self._first, "resetting": self._resetting}
        return super().state_dict() | move(ours, "cpu") | {"simulator": own}

    def load_state_dict(self, state: dict[str, Any]) -> Restored:
        if self._keeper is None or "simulator" not in state:
            return super().load_state_dict(state)
        self.reset(state["seed"])  # A wrapper may refuse a step before any reset.
        try:
            self._keeper.load_state_dict(unpack_state(state["simulator"], self.device))
        except FAULTS as error:
            raise fault_from(error) from error
        ours = state["obs"], state["first"], state["resetting"]
        self._obs, self._first, self._resetting = move(copy.deepcopy(ours), self.device)
        return Restored(self._obs, self._first, [])

    def render(self) -> Any:
        picture = self.env.render() if hasattr(self.env, "render") else None
        if picture is None:
            return None
        picture = torch.as_tensor(picture[0] if isinstance(picture, Sequence) else picture)
        return (picture[0] if picture.dim() == 4 else picture).numpy(force=True)

    def close(self) -> None:
        release(innermost(self.env))
        if hasattr(self.env, "close"):
            self.env.close()
