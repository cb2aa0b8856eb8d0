"""Variants of an environment as a config lists them, and the chance of each."""

import math
import random
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from lightning_rl.envs.reading import LOG_PREFIX
from lightning_rl.errors import ConfigError, suggest

#: Carries a step's task among the `log/…` values, which every kind of batch already passes on.
TASK = f"{LOG_PREFIX}lightning_rl.task"
#: The observation's entry for the task's place in the list.
TASK_KEY = "task"


@dataclass(frozen=True)
class Task:
    """A variant of a run's environment, with the same spaces.

    Args:
        name: The task's name in metrics, made of letters, digits and `_.-`. Default: its index in the list.
        env: Another environment id, or the import path of a factory. Default: the run's environment.
        kwargs: Keyword arguments for the environment, which override the run's own.
        wrappers: Further wrappers, which are applied outside the run's own.
        set: Values for attributes of the unwrapped environment, by path, as in `gravity` or
            `model.opt.timestep`. They are applied before each reset, so `reset` may overwrite them, and what
            the constructor derived from them must be listed too.
        scale: Factors by which such attributes are multiplied.
        solved_at: The score that solves this task in a sequence, in an `ordered` curriculum or as
            --eval.task. With none of those, it needs --solved.at. Default: --solved.at, or in a curriculum
            --curriculum.threshold.
        steps: The task's budget in a sequence, which --continual.method turns on. It has no effect otherwise.
            Default: --continual.steps_per_task.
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
