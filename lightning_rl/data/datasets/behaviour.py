"""Who acts while a data set is recorded."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch
from gymnasium import spaces as gym_spaces
from torch import Tensor

from lightning_rl.core.batches import Observation, State
from lightning_rl.data.evaluation import serves
from lightning_rl.envs.reading import fault_from
from lightning_rl.errors import ConfigError, at_least, between, positive, suggest
from lightning_rl.imports import import_object
from lightning_rl.networks.policy import Policy
from lightning_rl.spaces import Key, Spaces

RANDOM = "random"


@dataclass(frozen=True)
class Behaviour:
    """One part of a mix.

    Args:
        policy: `random`, a `Policy`, or a function from an observation to an action, or its import path.
        share: Its relative share of the episodes.
        noise: The spread of Gaussian noise on continuous actions, in units where their bounds are ±1.
        epsilon: The chance of a uniformly random action instead.
        sticky: The chance of repeating the previous action instead, which makes random play travel.
        sampled: Sample a `Policy`'s actions, instead of taking the most likely.
    """

    policy: str | Policy | Callable[[Any], Any] = RANDOM
    share: float = 1.0
    noise: float = 0.0
    epsilon: float = 0.0
    sticky: float = 0.0
    sampled: bool = False

    def __post_init__(self) -> None:
        for name in ("share", "noise", "epsilon", "sticky"):
            if type(value := getattr(self, name)) is bool or not isinstance(value, int | float):
                raise ConfigError(f"A behaviour's {name} must be a number, but is {value}.")
        if not (isinstance(self.policy, str) or callable(self.policy)):
            raise ConfigError(f"A behaviour's policy is {RANDOM} or an import path, not {self.policy}.")
        positive("", share=self.share)
        at_least(0, "", noise=self.noise)
        between(0, 1, "", epsilon=self.epsilon, sticky=self.sticky)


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


def nest(space: gym_spaces.Space, parts: Mapping[tuple[Key, ...], Any], path: tuple[Key, ...] = ()) -> Any:
    """Leaves, by their paths, in the structure of a space. What they lack, which is text, is left out."""
    if not isinstance(space, gym_spaces.Dict | gym_spaces.Tuple):
        return parts.get(path)
    named = isinstance(space, gym_spaces.Dict)
    children: Any = space.spaces.items() if isinstance(space, gym_spaces.Dict) else enumerate(space.spaces)
    built = {key: nest(child, parts, (*path, key)) for key, child in children}
    built = {key: part for key, part in built.items() if part is not None}
    return (built if named else tuple(built.values())) or None


def raw_observation(spaces: Spaces, obs: Observation) -> Any:
    """One observation or a batch, back in the environment's structure and types."""
    parts = {leaf.path: obs[leaf.name].numpy().astype(leaf.dtype)[()] for leaf in spaces.observation.leaves}
    return nest(spaces.observation.space, parts)


class BehaviourPolicy(Policy):
    """A `Behaviour` in the form that a collector plays."""

    def __init__(self, spaces: Spaces, behaviour: Behaviour) -> None:
        super().__init__(spaces)
        if behaviour.noise and not spaces.continuous:
            raise ConfigError("--noise needs continuous actions. For discrete ones, use --epsilon.")
        if behaviour.sticky and spaces.masked:
            raise ConfigError("--sticky could repeat an action that the mask has since forbidden.")
        self.noise, self.epsilon, self.sticky = behaviour.noise, behaviour.epsilon, behaviour.sticky
        self.sampled, chosen = behaviour.sampled, behaviour.policy
        self.trained = copy.deepcopy(chosen).cpu() if isinstance(chosen, Policy) else None
        self.function: Any = None
        if self.trained is not None and not serves(self.trained.spaces, spaces):
            raise ConfigError(
                f"The policy takes {self.trained.spaces.summary()}, but the environment has "
                f"{spaces.summary()}."
            )
        if self.trained is None and chosen != RANDOM:
            self.function = import_object(chosen) if isinstance(chosen, str) else chosen

    def initial_state(self, batch: int) -> State:
        state = {} if self.trained is None else self.trained.initial_state(batch)
        return state | {"repeated": torch.zeros(batch, self.spaces.action_size)}

    def decide(
        self, obs: Observation, state: State, first: Tensor, deterministic: bool
    ) -> tuple[Tensor, State]:
        previous, count = state["repeated"], len(first)
        action = uniform = self.wander(obs, state, first)[0]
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
        shown = [raw_observation(self.spaces, {k: v[env] for k, v in obs.items()}) for env in range(count)]
        try:
            leaves = zip(*(self.spaces.action.flatten(self.function(one)) for one in shown), strict=True)
            return self.action_map.invert([torch.from_numpy(np.array(leaf, float)) for leaf in leaves])
        except Exception as error:
            raise ConfigError(
                f"The policy's function must map an observation to an action in {self.spaces.action.space}, "
                f"but: {fault_from(error)}."
            ) from error
