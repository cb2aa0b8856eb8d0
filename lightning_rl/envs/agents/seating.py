"""The agents grouped by the policy that plays them, and where each group lies in the joint spaces."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any, Literal

import gymnasium as gym
import numpy as np

from lightning_rl.envs.agents.games import Agent, Game
from lightning_rl.envs.agents.options import OPPONENT, Agents, Player, as_name
from lightning_rl.envs.reading import find_spaces
from lightning_rl.errors import ConfigError, suggest
from lightning_rl.spaces import Layout, Spaces
from lightning_rl.spaces.layout import children

#: The name of the joint observation's first array, which has a row for each seat.
STATUS = "0"
#: Its columns. A seat `ACTS` in the next step. What it sees is the `FIRST` of its episode. The last step
#: `CLOSES` its latest move, whose outcome is in the other three.
ACTS, FIRST, CLOSES, REWARD, TERMINATED, TRUNCATED = COLUMNS = range(6)
#: The key under which a central critic finds the game's state.
CENTRAL_STATE = "central_state"


@dataclass(frozen=True, eq=False)
class Side:
    """The seats that one policy plays."""

    name: str
    #: Who may sit there. In self-play that is drawn for each episode.
    agents: tuple[Agent, ...]
    #: What an agent has; and the same with any state for a central critic.
    own: Spaces
    spaces: Spaces
    size: int
    role: Literal["learner", "opponent", "fixed"] = "learner"
    player: Player | None = None


class Seating:
    """The joint observation is the status, then each side's fields; the joint action is each side's leaves.

    Each of a side's arrays has a row for each of its seats.
    """

    def __init__(self, sides: Sequence[Side], turn_based: bool) -> None:
        self.sides, self.turn_based = list(sides), turn_based
        self.learners = [side for side in sides if side.role == "learner"]
        self.size = sum(side.size for side in sides)
        #: A side's rows of the status, and its leaves of the action.
        self.seats = spans({side.name: side.size for side in sides})
        self.leaves = spans({side.name: len(side.own.action.leaves) for side in sides})
        numbers = itertools.count(1)
        #: The joint observation's names for a side's fields.
        self.fields = {side.name: {name: str(next(numbers)) for name in side.spaces.fields} for side in sides}

    def joint_spaces(self) -> tuple[gym.spaces.Tuple, gym.spaces.Tuple]:
        fields = [(side.size, *form) for side in self.sides for form in side.spaces.fields.values()]
        # A Box's whole numbers are stored as floats anyway.
        seen = [
            _box((size, *shape), np.float32 if kind == np.int64 else kind) for size, shape, kind in fields
        ]
        taken = [_box((x.size, *leaf.shape), leaf.dtype) for x in self.sides for leaf in x.own.action.leaves]
        return gym.spaces.Tuple([_box((self.size, len(COLUMNS)), np.float32), *seen]), gym.spaces.Tuple(taken)


def spans(sizes: Mapping[str, int]) -> dict[str, slice]:
    """Where parts of these sizes lie, one after another."""
    ends = itertools.accumulate(sizes.values())
    return {name: slice(end - size, end) for (name, size), end in zip(sizes.items(), ends, strict=True)}


def _box(shape: tuple[int, ...], dtype: np.typing.DTypeLike) -> gym.spaces.Box:
    kind: Any = np.dtype(dtype)
    if kind.kind in "iu":
        return gym.spaces.Box(np.iinfo(kind).min, np.iinfo(kind).max, shape, kind.type)
    low, high = (0, 1) if kind.kind == "b" else (-np.inf, np.inf)
    return gym.spaces.Box(low, high, shape, kind.type)


def seat(game: Game, options: Agents, use_masks: bool, bounded: Callable[[gym.Space], gym.Space]) -> Seating:
    groups, sides = _grouped(game, options), list[Side]()
    taken = {OPPONENT, *(given for given, _ in groups if isinstance(given, str))}
    for given, agents in groups:
        name = given if isinstance(given, str) else _free(given.name if given else _stem(agents), taken)
        own = _spaces_of(game, agents, use_masks, bounded)
        side = Side(name, tuple(agents), own, own, len(agents))
        if isinstance(given, Player):
            side = replace(side, role="fixed", player=given)
        elif game.state_space is not None:
            side = replace(side, spaces=_with_state(own, game.state_space))
        sides.append(side)
    if not (learners := [side for side in sides if side.role == "learner"]):
        raise ConfigError("--agents.policies leaves no agent to learn. Give one of them a name, or no entry.")
    if options.self_play:
        if len(learners) > 1 or learners[0].size < 2:
            found = "; ".join(f"{side.name} has {_listed(side.agents)}" for side in learners)
            raise ConfigError(
                f"--agents.self_play needs one learning policy for two agents or more, but {found}."
            )
        (both,) = learners
        sides[sides.index(both)] = replace(both, size=1)
        sides.append(replace(both, name=OPPONENT, spaces=both.own, size=both.size - 1, role="opponent"))
    return Seating(sides, game.turn_based)


def _grouped(game: Game, options: Agents) -> list[tuple[str | Player | None, list[Agent]]]:
    """Agents with equal spaces, and what `policies` gives them."""
    assigned, names = options.assigned(), list(map(str, game.agents))
    for pattern in assigned:
        if not any(_matches(name, pattern) for name in names):
            hint = suggest(pattern, names) or f" The agents are {_listed(names)}."
            raise ConfigError(f"--agents.policies has {pattern}, which matches no agent.{hint}")
    groups: list[tuple[str | Player | None, list[Agent]]] = []
    for agent in game.agents:
        given = _choose(str(agent), assigned)
        peers = [members for other, members in groups if other == given]
        if alike := next((x for x in peers if game.spaces[x[0]] == game.spaces[agent]), None):
            alike.append(agent)
        elif peers and isinstance(given, str):
            first, second = (
                f"{x} has {' and '.join(map(str, game.spaces[x]))}" for x in (peers[0][0], agent)
            )
            raise ConfigError(
                f"Agents need equal spaces to share the policy {given}, but {first}, and {second}."
            )
        else:
            groups.append((given, [agent]))
    return groups


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)


def _choose(name: str, assigned: Mapping[str, str | Player]) -> str | Player | None:
    """By its own name, or else the longest pattern: configs are merged and sorted, so order says nothing."""
    if name in assigned:
        return assigned[name]
    found = sorted((pattern for pattern in assigned if _matches(name, pattern)), key=len, reverse=True)
    for other in found[1:]:
        if len(other) == len(found[0]) and assigned[other] != assigned[found[0]]:
            raise ConfigError(
                f"In --agents.policies, both {found[0]} and {other} match {name}. Name it itself."
            )
    return assigned[found[0]] if found else None


def _stem(agents: Sequence[Agent]) -> str:
    """`agent` for `agent_0` and `agent_1`."""
    stem, *others = {as_name(str(agent).rstrip("0123456789")) for agent in agents}
    return stem if stem and not others else "shared"


def _free(stem: str, taken: set[str]) -> str:
    name = next(
        x for x in itertools.chain([stem], (f"{stem}_{n}" for n in itertools.count(2))) if x not in taken
    )
    taken.add(name)
    return name


def _listed(agents: Iterable[Agent], most: int = 8) -> str:
    names = list(map(str, agents))
    return ", ".join(names[:most]) + f" and {len(names) - most:,} more" * (len(names) > most)


def _spaces_of(
    game: Game, agents: Sequence[Agent], use_masks: bool, bounded: Callable[[gym.Space], gym.Space]
) -> Spaces:
    observation, action = game.spaces[agents[0]]
    kinds = {leaf.kind == "discrete" for leaf in Layout(action).leaves}
    # Agents that have had no turn yet are taken to be like those that have.
    masked = game.masked if game.starters.isdisjoint(agents) else game.masked.intersection(agents)
    in_info = True in kinds and bool(masked)
    return find_spaces(observation, bounded(action) if False in kinds else action, in_info, use_masks)


def _with_state(own: Spaces, state: gym.Space) -> Spaces:
    """Its leaves keep their names, so the same weights can act on the agent's own observation."""
    space = own.observation.space
    parts = (
        {"observation": space}
        if (inner := children(space)) is None
        else {str(k): x for k, x in inner.items()}
    )
    if CENTRAL_STATE in parts:
        raise ConfigError(f"--agents.central_critic would replace the observation's own {CENTRAL_STATE}.")
    return replace(own, observation=Layout(gym.spaces.Dict([*parts.items(), (CENTRAL_STATE, state)])))
