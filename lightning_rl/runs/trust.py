"""The environment that `--data.…` flags or a checkpoint name, and the code that making it would import."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from lightning_rl.config.layers import apply_layer
from lightning_rl.errors import ConfigError
from lightning_rl.imports import import_object

if TYPE_CHECKING:
    from lightning_rl.envs.source import EnvSource

#: The options of `fit` that shape an environment, with their types.
ENV_OPTIONS: dict[str, tuple[type, str]] = {
    "env": (str, "a name"),
    "env_kwargs": (dict, "a mapping"),
    "wrappers": (list, "a list, as in '[gymnasium.wrappers.ClipAction]'"),
    "vectorization": (str, "a name"),
    "action_repeat": (int, "a whole number"),
    "time_limit": (int, "a whole number"),
    "action_masks": (bool, "true or false"),
    "tasks": (list, "a list, as in '[{scale: {gravity: 2}}]'"),
    "task_id": (bool, "true or false"),
    "raw_returns": (bool, "true or false"),
}
KNOWN_WRAPPER = re.compile(r"(gymnasium\.wrappers(\.\w+)*|lightning_rl\.envs\.wrappers)[.:]\w+")


def make_source(data: dict[str, Any]) -> "EnvSource":
    from lightning_rl.envs.source import EnvSource

    given = {name: value for name, value in data.items() if value is not None}
    for name, value in given.items():
        if type(value) is not ENV_OPTIONS[name][0]:
            raise ConfigError(f"--data.{name} must be {ENV_OPTIONS[name][1]}, but is {value}.")
    if "env" not in given:
        raise ConfigError("Name an environment with --data.env.")
    return EnvSource(**given)


def run_source(data: dict[str, Any], overrides: dict[str, Any], trust_code: bool) -> "EnvSource":
    """The environment of a run's `data` options, under the user's `--data.…` flags."""
    config = {"data": {name: value for name, value in data.items() if name in ENV_OPTIONS}}
    if not trust_code:
        _refuse_foreign_code(config["data"], overrides)
    apply_layer(config, overrides)
    return make_source(config["data"])


def recipe_code(dataset: Any) -> list[str]:
    """The functions that recording a data set would import."""
    listed = dataset.get("policies", ()) if isinstance(dataset, dict) else ()
    names = (part.get("policy", "random") if isinstance(part, dict) else part for part in listed)
    return [str(name) for name in names if name != "random"]


def _refuse_foreign_code(data: dict[str, Any], overrides: dict[str, Any]) -> None:
    """A checkpoint may come from anyone, and importing a module runs it."""
    from lightning_rl.envs.making import names_code
    from lightning_rl.envs.tasks import read_tasks

    foreign = {}
    if "data.env" not in overrides and names_code(str(data.get("env"))):
        foreign["--data.env"] = [str(data["env"])]
    if "data.wrappers" not in overrides:
        foreign["--data.wrappers"] = _unknown_wrappers(data.get("wrappers") or ())
    if "data.tasks" not in overrides:
        tasks = read_tasks(data.get("tasks") or ())
        foreign["--data.tasks"] = [task.env for task in tasks if task.env and names_code(task.env)]
        foreign["--data.tasks"] += [path for task in tasks for path in _unknown_wrappers(task.wrappers)]
    if foreign := {option: paths for option, paths in foreign.items() if paths}:
        raise ConfigError(
            f"This checkpoint names code to import: {', '.join(x for xs in foreign.values() for x in xs)}. "
            f"If you trust it, pass --trust_code, or name the code yourself with {' and '.join(foreign)}."
        )


def _unknown_wrappers(listed: Sequence[Any]) -> list[str]:
    paths = [str(path) for one in listed for path in (one if isinstance(one, dict) else [one])]
    return [path for path in paths if not _is_known_wrapper(path)]


def _is_known_wrapper(path: str) -> bool:
    import gymnasium as gym

    # Those modules also expose whatever they import, so the name alone is not enough.
    found = KNOWN_WRAPPER.fullmatch(path) and not re.search(r"\.py[.:]", path) and import_object(path)
    return isinstance(found, type) and issubclass(found, gym.Wrapper | gym.vector.VectorWrapper)
