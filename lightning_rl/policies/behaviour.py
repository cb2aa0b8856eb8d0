"""Who acts while a data set is recorded."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_rl.config.schema import NonNegative, Positive, Proportion, check_options
from lightning_rl.core.policy import Policy
from lightning_rl.envs.making import accepts
from lightning_rl.envs.reading import EnvironmentFault, fault_from, masks_as_given
from lightning_rl.errors import ConfigError, suggest
from lightning_rl.functional.tensors import Observation, State
from lightning_rl.imports import import_object
from lightning_rl.networks.encoders import NoEncoder
from lightning_rl.spaces import MASK, Leaf, Path, Spaces
from lightning_rl.spaces.layout import nest

RANDOM = "random"


@dataclass(frozen=True)
class Behaviour:
    """One of the policies whose episodes make up a recorded data set.

    Args:
        policy: `random`, a `Policy`, or a function from an observation to an action, or its import path. The
            `record` command also takes a run.
        share: Its share of the episodes, relative to those of the other policies.
        noise: The standard deviation of Gaussian noise on continuous actions, in units where their bounds are
            ±1.
        epsilon: The probability of taking a uniformly random action instead.
        sticky: The probability of repeating the previous action instead, which carries random play further.
        sampled: Sample a trained policy's actions, instead of taking the most likely one.
    """

    policy: str | Policy | Callable[[Any], Any] = RANDOM
    share: Positive = 1.0
    noise: NonNegative = 0.0
    epsilon: Proportion = 0.0
    sticky: Proportion = 0.0
    sampled: bool = False

    def __post_init__(self) -> None:
        for name in ("share", "noise", "epsilon", "sticky"):
            if type(value := getattr(self, name)) is bool or not isinstance(value, int | float):
                raise ConfigError(f"A behaviour's {name} must be a number, but is {value}.")
        if not (isinstance(self.policy, str) or callable(self.policy)):
            raise ConfigError(f"A behaviour's policy is {RANDOM} or an import path, not {self.policy}.")
        check_options(Behaviour, "", vars(self))


def read_behaviours(listed: Sequence[Any]) -> list[Behaviour]:
    """From `Behaviour`s, mappings of their arguments, or just policies."""
    if not isinstance(listed, list | tuple) or not listed:
        raise ConfigError(f"The policies to record must be a list of at least one, not {listed}.")
    known, behaviours = [field.name for field in fields(Behaviour)], []
    for given in listed:
        if isinstance(given, Mapping):
            if unknown := [str(key) for key in given if key not in known]:
                hint = suggest(unknown[0], known) or f" It has {', '.join(known)}."
                raise ConfigError(f"A behaviour has no {unknown[0]}.{hint}")
            given = Behaviour(**given)
        behaviours.append(given if isinstance(given, Behaviour) else Behaviour(given))
    return behaviours


def raw_leaves(spaces: Spaces, obs: Observation) -> dict[Path, Any]:
    """One observation or a batch, back in the environment's types and by its leaves' paths."""
    arrays = {name: part.numpy() for name, part in obs.items()}
    if spaces.mask_leaves:
        arrays |= masks_as_given(spaces, arrays[MASK])
    return {leaf.path: _within(leaf, arrays[leaf.name])[()] for leaf in spaces.observation.leaves}


def _within(leaf: Leaf, stored: np.ndarray) -> np.ndarray:
    """A whole number near its type's limit rounds past it as a float32, and would wrap around."""
    if stored.dtype.kind == "f" and leaf.dtype.kind in "iu":
        stored = stored.clip(max=np.nextafter(np.float32(np.iinfo(leaf.dtype).max + 1), np.float32(0)))
    return stored.astype(leaf.dtype)


class BehaviourPolicy(Policy):
    """A `Behaviour` in the form that a collector plays."""

    def __init__(self, spaces: Spaces, behaviour: Behaviour) -> None:
        if isinstance(behaviour.policy, Policy):
            spaces = spaces.like(behaviour.policy.spaces)
        super().__init__(spaces, default_encoder=(NoEncoder, {}))
        if behaviour.noise and not spaces.continuous:
            raise ConfigError("--noise needs continuous actions. For discrete ones, use --epsilon.")
        if behaviour.sticky and spaces.masked:
            raise ConfigError("--sticky could repeat an action that the mask has since forbidden.")
        self.noise, self.epsilon, self.sticky = behaviour.noise, behaviour.epsilon, behaviour.sticky
        self.sampled, chosen = behaviour.sampled, behaviour.policy
        self.trained = (
            chosen.copy_for(spaces, "the environment").cpu() if isinstance(chosen, Policy) else None
        )
        self.function: Any = None
        if self.trained is None and chosen != RANDOM:
            self.function = import_object(chosen) if isinstance(chosen, str) else chosen
        #: A mask that is not in the observation goes to a function with an argument of its name.
        self._takes_mask = spaces.masked and not spaces.mask_leaves and accepts(self.function, MASK)

    def initial_state(self, batch: int) -> State:
        state = {} if self.trained is None else self.trained.initial_state(batch)
        return state | {"repeated": torch.zeros(batch, self.spaces.action_size)}

    def decide(
        self, obs: Observation, state: State, first: Tensor, deterministic: bool
    ) -> tuple[Tensor, State]:
        previous, count = state["repeated"], len(first)
        action = uniform = self.act_randomly(obs, state, first)[0]
        if self.trained is not None:
            own = {name: part for name, part in state.items() if name != "repeated"}
            action, state = self.trained.act(obs, own, first, not self.sampled)
            action = self.action_map.invert(self.trained.action_map(action))  # Its bounds may be narrower.
        elif self.function is not None:
            action = self._ask(obs, count)
        continuous = torch.arange(action.shape[1]) < self.spaces.continuous
        action = action + self.noise * torch.randn_like(action) * continuous
        action = torch.where(torch.rand(count, 1) < self.epsilon, uniform, action)
        action = torch.where((torch.rand(count, 1) < self.sticky) & ~first.unsqueeze(1), previous, action)
        return action, state | {"repeated": action}

    def _ask(self, obs: Observation, count: int) -> Tensor:
        rows = (raw_leaves(self.spaces, {k: v[env] for k, v in obs.items()}) for env in range(count))
        shown = [nest(self.spaces.observation.space, row) for row in rows]
        beside: list[dict[str, Any]] = [{}] * count
        if self._takes_mask:
            beside = [{MASK: mask} for mask in masks_as_given(self.spaces, obs[MASK].numpy())[MASK]]
        try:
            chosen = (self.function(one, **more) for one, more in zip(shown, beside, strict=True))
            leaves = zip(*map(self.spaces.action.flatten, chosen), strict=True)
            arrays = [np.array(leaf, float) for leaf in leaves]
            for leaf, array in zip(self.spaces.action.leaves, arrays, strict=True):
                given = array.reshape(count, *leaf.shape)
                if leaf.kind == "discrete" and (outside := (given < leaf.low) | (given > leaf.high)).any():
                    raise EnvironmentFault(f"it gave {given[outside][0]:g}")
            return self.action_map.invert(list(map(torch.from_numpy, arrays)))
        except Exception as error:
            raise ConfigError(
                f"The policy's function must map an observation to an action in {self.spaces.action.space}, "
                f"but: {fault_from(error)}."
            ) from error
