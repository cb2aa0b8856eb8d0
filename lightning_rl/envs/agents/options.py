"""Who plays which agent, as the user asks."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from pathlib import PurePath
from typing import Annotated, Any, Literal

from lightning_rl.config.schema import Count, Proportion, Repeats, Requires, Whole, at_most, check_options
from lightning_rl.errors import ConfigError, suggest
from lightning_rl.imports import plain

RANDOM, OPPONENT = "random", "opponent"
#: What may be part of a metric's name and of a module's.
NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_-]*")
MAX_POOL = 100
FORMS = f"{RANDOM}, {{run: RUN}} or {{function: IMPORT_PATH}}"


def as_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]+", "_", text).strip("_-")


@dataclass(frozen=True)
class Player:
    """A fixed policy does not learn. It is the word `random`, or a mapping with either `run` or `function`.

    Args:
        name: Its name in metrics. Default: the name of the run or function.
        run: The run folder, checkpoint or MLflow run id whose policy plays. Its weights are copied into this
            run's checkpoints. Default: none.
        function: A function from an agent's observation to its action, or its import path. A mask from `info`
            is passed to it if it has an argument `action_mask`. Default: none.
        agent: The name of an agent or policy, if the run learned several policies. Default: the policy that
            played this agent.
        checkpoint: Which of the run's checkpoints to load.
        trust_code: Allow importing a policy or encoder class that the run names.
        sampled: Sample the run's actions, instead of taking the most likely one.
        epsilon: The probability of taking a uniformly random action instead.
    """

    name: str = RANDOM
    run: str | None = None
    function: str | Callable[..., Any] | None = None
    agent: str | None = None
    checkpoint: Literal["last", "best"] = "last"
    trust_code: bool = False
    sampled: bool = False
    epsilon: Proportion = 0.0


def read_player(option: str, given: Any) -> Player:
    if given == RANDOM:
        return Player()
    given = {"function": given} if callable(given) else given
    if not isinstance(given, Mapping) or ("run" in given) == ("function" in given):
        learner = "a name of letters, digits and _-, or " * (option == "policies")
        raise ConfigError(f"Each of --agents.{option} must be {learner}{FORMS}, but one is {given}.")
    known = [field.name for field in fields(Player)]
    for key, value in given.items():
        if key not in known:
            hint = suggest(str(key), known) or f" It has {', '.join(known)}."
            raise ConfigError(f"A player in --agents.{option} has no {key}.{hint}")
        if key in ("trust_code", "sampled") and not isinstance(value, bool):
            raise ConfigError(f"A player's {key} must be true or false, but is {value}.")
    if "run" in given:
        if not (isinstance(given["run"], str | os.PathLike) and given["run"]):
            raise ConfigError(f"A player's run must be a path or an MLflow run id, but is {given['run']!r}.")
        given = {**given, "run": os.fspath(given["run"])}
        usual = PurePath(given["run"]).name
    elif (isinstance(given["function"], str) and given["function"]) or callable(given["function"]):
        usual = re.split("[.:]", plain(given["function"]))[-1]
    else:
        raise ConfigError(f"A player's function must be an import path, but is {given['function']!r}.")
    player = Player(**{**given, "name": as_name(str(given.get("name", usual))) or "fixed"})
    check_options(Player, f"agents.{option}", vars(player))
    return player


@dataclass(frozen=True)
class Agents:
    """Assigns policies to the agents of a PettingZoo environment.

    Args:
        policies: Maps the names of agents, or patterns of them, to the name of a policy that learns, or to a
            fixed one: `random`, `{run: RUN}` or `{function: IMPORT_PATH}`. An exact name prevails over a
            pattern, and a longer pattern over a shorter one. Default: agents with equal spaces share a
            policy.
        central_critic: Let the critic also read the environment's `state()`, or if it has none, all agents'
            observations. This turns PPO into MAPPO.
        self_play: Train by self-play. The learner plays a random agent in each game, against its latest
            policy or an earlier snapshot of it.
        opponents: The opponents in evaluation: a list of `random`, `{run: RUN}` or `{function: IMPORT_PATH}`.
            Each gets --eval.episodes games. Default: `random`.
        pool_size: The number of latest snapshots that are kept as opponents.
        snapshot_every: The number of steps between snapshots. Default: a twentieth of the budget.
        latest_share: The fraction of the games that are against the latest policy, rather than a snapshot.
        rating_games: The number of games against the earlier snapshots from which a new one gets its Elo
            rating. 0 turns the rating off.
    """

    policies: dict[Any, Any] | None = None
    central_critic: bool = False
    self_play: bool = False
    opponents: Annotated[Any, Requires("self_play")] = None
    pool_size: Annotated[Repeats, at_most(MAX_POOL), Requires("self_play")] = 10
    snapshot_every: Annotated[Count | None, Requires("self_play")] = None
    latest_share: Annotated[Proportion, Requires("self_play")] = 0.5
    rating_games: Annotated[Whole, Requires("self_play")] = 100

    def __post_init__(self) -> None:
        check_options(Agents, "agents", vars(self))
        if not isinstance(self.policies, Mapping | None):
            raise ConfigError(f"--agents.policies must map agents to policies, but is {self.policies}.")
        self.assigned()
        names = [player.name for player in self.fixed_opponents()]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise ConfigError(f"Two of --agents.opponents are called {twice}. Give one a `name`.")

    def assigned(self) -> dict[str, str | Player]:
        """By pattern: a learning policy's name, or a fixed player."""
        return {
            str(pattern): given if _is_learner(given) else read_player("policies", given)
            for pattern, given in (self.policies or {}).items()
        }

    def fixed_opponents(self) -> list[Player]:
        listed = self.opponents if isinstance(self.opponents, list | tuple) else [self.opponents or RANDOM]
        return [read_player("opponents", given) for given in listed or [RANDOM]]

    def code(self) -> dict[str, list[str]]:
        """The functions that playing would import, by option."""
        players = {"policies": self.assigned().values(), "opponents": self.fixed_opponents()}
        found = {
            f"agents.{option}": [plain(x.function) for x in listed if isinstance(x, Player) and x.function]
            for option, listed in players.items()
        }
        return {option: paths for option, paths in found.items() if paths}

    def changed(self) -> list[str]:
        """The options that are not at their defaults."""
        return [field.name for field in fields(self) if getattr(self, field.name) != field.default]

    def describe(self) -> dict[str, Any]:
        """As a config has them."""
        return plain(vars(self) | {name: _spelled(getattr(self, name)) for name in ("policies", "opponents")})


def _is_learner(given: Any) -> bool:
    if given == OPPONENT:
        raise ConfigError(
            f"--agents.policies cannot call a policy {OPPONENT}, which self-play's metrics use."
        )
    return isinstance(given, str) and given != RANDOM and NAME.fullmatch(given) is not None


def _spelled(given: Any) -> Any:
    """A bare function's path would be read back as a name."""
    if isinstance(given, Mapping):
        return {key: part if key == "function" else _spelled(part) for key, part in given.items()}
    if isinstance(given, list | tuple):
        return list(map(_spelled, given))
    return {"function": given} if callable(given) else given
