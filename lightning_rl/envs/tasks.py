"""Variants of an environment, and moving between them from one episode to the next."""

import copy
import functools
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np

from lightning_rl.envs.reading import LOG_PREFIX
from lightning_rl.errors import ConfigError, suggest
from lightning_rl.imports import plain

#: Carries a step's task among the `log/…` values, which every kind of batch already passes on.
TASK = f"{LOG_PREFIX}lightning_rl.task"


@dataclass(frozen=True)
class Task:
    """A variant of a run's environment, with the same spaces.

    Args:
        env: Another id or factory path.
        kwargs: Arguments of the environment, over the run's own.
        set: Values for attributes of the unwrapped environment, by path: `gravity`, `model.opt.timestep`.
        scale: Factors for such attributes.
    """

    env: str | None = None
    kwargs: dict[str, Any] = field(default_factory=dict)
    set: dict[str, Any] = field(default_factory=dict)
    scale: dict[str, Any] = field(default_factory=dict)

    @property
    def build(self) -> str:
        """Equal for tasks that one environment object can serve."""
        return repr((self.env, sorted(self.kwargs.items()))) if self.env or self.kwargs else ""


@dataclass(frozen=True)
class TaskMix:
    """Tasks, and the relative chance of each being an episode's."""

    tasks: Sequence[Task]
    weights: Sequence[float]

    def __post_init__(self) -> None:
        if not self.tasks or not all(isinstance(task, Task) for task in self.tasks):
            raise ConfigError(f"Tasks must be a list of at least one Task, not {self.tasks}.")
        usable = all(0 <= weight < math.inf for weight in self.weights) and sum(self.weights) > 0
        if len(self.weights) != len(self.tasks) or not usable:
            raise ConfigError(
                f"{len(self.tasks)} tasks need as many weights, none negative and not all 0, but they are "
                f"{list(self.weights)}."
            )

    def draw(self, seed: int) -> tuple[int, Task]:
        (index,) = random.Random(seed).choices(range(len(self.tasks)), self.weights)
        return index, self.tasks[index]

    def describe(self) -> dict[str, Any]:
        return plain(asdict(self))

    @staticmethod
    def from_description(description: dict[str, Any]) -> "TaskMix":
        return TaskMix([Task(**task) for task in description["tasks"]], description["weights"])


class Variants:
    """One copy's environments: the run's own, and one more for each task that needs its own built."""

    def __init__(self, env: gym.Env, make: Callable[[Task], gym.Env] | None) -> None:
        self._built, self._make = {"": env}, make
        self._nominal: list[tuple[Any, str, Any]] = []

    def select(self, task: Task) -> gym.Env:
        """The environment for a task. What the previous task changed is put back first."""
        while self._nominal:
            _assign(*self._nominal.pop())
        if task.build not in self._built:
            self._built[task.build] = self._build(task)
        env = self._built[task.build]
        for changes, scaling in ((task.set, False), (task.scale, True)):
            for path, value in changes.items():
                try:
                    *parents, name = path.split(".")
                    owner = functools.reduce(_attribute, parents, env.unwrapped)
                    nominal = copy.copy(_attribute(owner, name))
                    changed = np.multiply(nominal, value).tolist() if scaling else value
                    _assign(owner, name, changed)
                except (AttributeError, TypeError, ValueError) as error:
                    raise ConfigError(f"A task cannot change {path}: {error}") from error
                self._nominal.append((owner, name, nominal))
        return env

    def _build(self, task: Task) -> gym.Env:
        assert self._make is not None
        env, own = self._make(task), self._built[""]
        alike = gym.spaces.utils.is_space_dtype_shape_equiv
        if not (alike(env.observation_space, own.observation_space) and env.action_space == own.action_space):
            env.close()
            raise ConfigError(
                f"The tasks of a run share their spaces, but {task} has {env.observation_space} and "
                f"{env.action_space}, not {own.observation_space} and {own.action_space}."
            )
        return env

    def close_extras(self) -> None:
        for key in list(self._built)[1:]:
            self._built.pop(key).close()


def try_tasks(tasks: Sequence[Task], make: Callable[[Task], gym.Env], tried: set[str]) -> None:
    """Refuse a bad task now, not hours later when it is first drawn. New values alone need no new try."""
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
    if not hasattr(owner, name):
        raise AttributeError(f"{type(owner).__name__} has no {name}.{suggest(name, dir(owner))}")
    return getattr(owner, name)


def _assign(owner: Any, name: str, value: Any) -> None:
    present = getattr(owner, name)
    if isinstance(present, np.ndarray):
        present[...] = value  # A simulator's arrays are views of its own memory.
    else:
        setattr(owner, name, value)
