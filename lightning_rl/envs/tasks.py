"""Variants of an environment, and moving between them from one episode to the next."""

import copy
import functools
import math
import numbers
import random
import re
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Any

import gymnasium as gym
import numpy as np

from lightning_rl.envs.reading import LOG_PREFIX
from lightning_rl.errors import ConfigError, suggest
from lightning_rl.spaces import Layout

#: Carries a step's task among the `log/…` values, which every kind of batch already passes on.
TASK = f"{LOG_PREFIX}lightning_rl.task"
#: The observation's entry for the task's place in the list.
TASK_KEY = "task"


@dataclass(frozen=True)
class Task:
    """A variant of a run's environment, with the same spaces.

    Args:
        name: For metrics. Default: its place in the list.
        env: Another id or factory path.
        kwargs: Arguments of the environment, over the run's own.
        wrappers: More wrappers, outside the run's own.
        set: Values for attributes of the unwrapped environment, by path: `gravity`, `model.opt.timestep`.
        scale: Factors for such attributes.
        solved_at: The mean return that solves it, in place of --solved.at.
        steps: Its budget in a sequence.
    """

    name: str = ""
    env: str | None = None
    kwargs: dict[str, Any] = field(default_factory=dict)
    wrappers: Sequence[Any] = ()
    set: dict[str, Any] = field(default_factory=dict)
    scale: dict[str, Any] = field(default_factory=dict)
    solved_at: float | None = None
    steps: int | None = None

    @property
    def build(self) -> str:
        """Equal for tasks that one environment object can serve."""
        parts = (self.env, sorted(self.kwargs.items()), self.wrappers)
        return repr(parts) if any(parts) else ""

    def describe(self) -> dict[str, Any]:
        """The arguments that are set."""
        return {name: value for name, value in vars(self).items() if value or value == 0}


def _storable(value: Any) -> Any:
    """A copy that a checkpoint gives back as it is. Changing a value silently would change the task."""
    if type(value) is dict:
        return {_storable(key): _storable(part) for key, part in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_storable, value))
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    raise ConfigError(
        f"A task is checkpointed, so it holds only numbers, text, lists, tuples and dicts, not {value!r}. "
        "Name code by its import path."
    )


KINDS = {
    "name": (str | int, "text; quote it"),
    "env": (str, "an id or an import path"),
    "wrappers": (list | tuple, "a list"),
    "solved_at": (int | float, "a number"),
    "steps": (int | float, "a number"),
    **dict.fromkeys(["kwargs", "set", "scale"], (dict, "a mapping")),
}


def read_tasks(listed: Sequence[Any]) -> list[Task]:
    """Named tasks of plain data, from `Task`s, mappings of their arguments, or environment ids."""
    if not isinstance(listed, list | tuple):
        raise ConfigError(f"Tasks must be a list, not {listed}.")
    tasks: list[Task] = []
    for place, given in enumerate(listed):
        if isinstance(given, str):
            given = {"env": given, "name": re.sub(r"[^\w.-]", "_", given)}
        given = _storable(given.describe() if isinstance(given, Task) else given)
        if not isinstance(given, dict):
            raise ConfigError(
                f"A task is an environment id or a mapping such as {{scale: {{gravity: 2}}}}, not {given}."
            )
        given = {key: value for key, value in given.items() if value is not None}
        for key, value in given.items():
            if key not in KINDS:
                raise ConfigError(
                    f"A task has no {key}.{suggest(key, KINDS) or ' It has ' + ', '.join(KINDS) + '.'}"
                )
            if isinstance(value, bool) or not isinstance(value, KINDS[key][0]):
                raise ConfigError(f"A task's {key} must be {KINDS[key][1]}, but is {value}.")
        name = str(given.get("name", place))
        if not re.fullmatch(r"\w[\w.-]*", name) or name in (task.name for task in tasks):
            raise ConfigError(
                f"A task's name is its own, and has letters, digits and _.- only, but one is '{name}'."
            )
        if not given.get("steps", 1) >= 1:
            raise ConfigError(f"Task {name}'s steps must be at least 1.")
        given["name"] = name
        tasks.append(Task(**given))
    return tasks


@dataclass(frozen=True)
class TaskMix:
    """Tasks, and the relative chance of each being an episode's."""

    tasks: Sequence[Task]
    weights: Sequence[float]
    #: Ranges from which each episode draws further factors, by attribute.
    factors: Mapping[str, Sequence[float]] = field(default_factory=dict)
    #: Whether a running episode is truncated once its task's weight is 0.
    abandon: bool = False

    def __post_init__(self) -> None:
        if not self.tasks:
            raise ConfigError("There must be at least one task.")
        usable = all(0 <= weight < math.inf for weight in self.weights) and sum(self.weights) > 0
        if len(self.weights) != len(self.tasks) or not usable:
            raise ConfigError(
                f"{len(self.tasks)} tasks need as many weights, none negative and not all 0, but they are "
                f"{list(self.weights)}."
            )

    def abandons(self, place: int) -> bool:
        return self.abandon and not (place < len(self.weights) and self.weights[place])

    def draw(self, seed: int) -> tuple[int, Task]:
        generator = random.Random(seed)
        (index,) = generator.choices(range(len(self.tasks)), self.weights)
        return index, self.scaled(self.tasks[index], generator)

    def scaled(self, task: Task, generator: random.Random) -> Task:
        drawn = {
            path: np.multiply(task.scale.get(path, 1), generator.uniform(*ends)).tolist()
            for path, ends in self.factors.items()
        }
        return replace(task, scale=task.scale | drawn) if drawn else task

    def describe(self) -> dict[str, Any]:
        return vars(self) | {"tasks": [task.describe() for task in self.tasks]}

    @staticmethod
    def from_description(description: dict[str, Any]) -> "TaskMix":
        return replace(TaskMix(**description), tasks=read_tasks(description["tasks"]))


class ShowTask(gym.ObservationWrapper):
    """Adds the task's place in the list to the observation, which becomes a dict if it is not one."""

    def __init__(self, env: gym.Env, count: int) -> None:
        super().__init__(env)
        inner, self.place = env.observation_space, 0
        self._nest = not isinstance(inner, gym.spaces.Dict)
        parts = dict(inner.spaces) if isinstance(inner, gym.spaces.Dict) else {"observation": inner}
        if TASK_KEY in parts:
            raise ConfigError(f"--data.task_id would replace the observation's own '{TASK_KEY}'.")
        self.observation_space = gym.spaces.Dict(parts | {TASK_KEY: gym.spaces.Discrete(count)})

    def observation(self, observation: Any) -> dict[str, Any]:
        return {**({"observation": observation} if self._nest else observation), TASK_KEY: self.place}


class Variants:
    """One copy's environments: the run's own, and one more for each task that needs its own built."""

    def __init__(self, env: gym.Env, make: Callable[[Task], gym.Env] | None) -> None:
        self._built, self._make = {"": env}, make
        self._nominal: list[tuple[Any, str, Any]] = []

    def select(self, task: Task, others: Sequence[Task] = ()) -> gym.Env:
        """The environment for a task, with the last task's changes undone. Those of `others` stay open."""
        while self._nominal:
            _assign(*self._nominal.pop())
        if len(self._built) > 1:
            self.close_extras({kept.build for kept in (task, *others)})
        if task.build not in self._built:
            self._built[task.build] = self._build(task)
        env = self._built[task.build]
        for changes, scaling in ((task.set, False), (task.scale, True)):
            for path, value in changes.items():
                try:
                    *parents, name = path.split(".")
                    owner = functools.reduce(_attribute, parents, env.unwrapped)
                    nominal = copy.copy(_attribute(owner, name))
                    changed = _scaled(nominal, value) if scaling else _checked(nominal, copy.deepcopy(value))
                    _assign(owner, name, changed)
                except (AttributeError, TypeError, ValueError) as error:
                    raise ConfigError(f"Task {task.name} cannot change {path}: {error}") from error
                self._nominal.append((owner, name, nominal))
        return env

    def _build(self, task: Task) -> gym.Env:
        assert self._make is not None
        env, own = self._make(task), self._built[""]
        if not (
            _alike(env.observation_space, own.observation_space) and env.action_space == own.action_space
        ):
            env.close()
            raise ConfigError(
                f"The tasks of a run share their spaces, but task {task.name} has {env.observation_space} "
                f"and {env.action_space}, not {own.observation_space} and {own.action_space}."
            )
        return env

    def close_extras(self, but: Set[str] = frozenset()) -> None:
        for key in self._built.keys() - {""} - but:
            self._built.pop(key).close()


def try_tasks(mix: TaskMix, make: Callable[[Task], gym.Env], tried: set[str]) -> None:
    """Refuse a bad task now, not hours later when it is first drawn. New values alone need no new try."""
    tasks = (mix.scaled(task, random.Random(0)) for task in mix.tasks)
    kinds = {repr((task.build, sorted(task.set), sorted(task.scale))): task for task in tasks}
    if untried := [kind for kind in kinds if kind not in tried]:
        with make(Task()) as env:
            variants = Variants(env, make)
            try:
                for kind in untried:
                    variants.select(kinds[kind])
            finally:
                variants.close_extras()
        tried.update(untried)


def _attribute(owner: Any, name: str) -> Any:
    if name.startswith("__") or not hasattr(owner, name):  # A checkpoint's tasks may come from anyone.
        raise AttributeError(f"{type(owner).__name__} has no {name}.{suggest(name, dir(owner))}")
    return getattr(owner, name)


def _alike(a: gym.Space, b: gym.Space) -> bool:
    return [leaf.signature for leaf in Layout(a).leaves] == [leaf.signature for leaf in Layout(b).leaves]


def _scaled(nominal: Any, factor: Any) -> Any:
    product = np.multiply(nominal, factor)
    if np.asarray(nominal).dtype.kind in "iu" and (product == product.round()).all():
        product = product.astype(int)
    return _checked(nominal, tuple(product.tolist()) if isinstance(nominal, tuple) else product.tolist())


def _checked(nominal: Any, value: Any) -> Any:
    """The value, unless it would be silently stretched or rounded, or is of another kind altogether."""
    if isinstance(nominal, np.ndarray):
        if np.shape(value) != nominal.shape or (nominal.dtype.kind != "f" and np.any(np.mod(value, 1))):
            raise ValueError(
                f"it is an array of {nominal.dtype} with shape {nominal.shape}, and {value} is not"
            )
    elif isinstance(value, dict) and not isinstance(nominal, dict | None):
        raise ValueError("write the whole path with dots, as in model.opt.timestep")
    elif isinstance(nominal, numbers.Real) and not isinstance(value, numbers.Real | None):
        raise ValueError(f"it is a number, and {value!r} is not")
    return value


def _assign(owner: Any, name: str, value: Any) -> None:
    present = getattr(owner, name)
    if isinstance(present, np.ndarray):
        present[...] = value  # A simulator's arrays are views of its own memory.
    else:
        setattr(owner, name, value)
