"""The environment that `--data.…` flags or a checkpoint name, and the code that making it would import."""

import re
from collections.abc import Sequence
from typing import Any

import gymnasium as gym

from lightning_rl.config.layers import apply_layer
from lightning_rl.config.messages import fits, wrong_type
from lightning_rl.config.schema import options_of
from lightning_rl.envs.making import names_code
from lightning_rl.envs.source import ENV_OPTIONS, EnvSource
from lightning_rl.envs.tasks import read_tasks
from lightning_rl.errors import ConfigError
from lightning_rl.imports import import_object

KNOWN_WRAPPER = re.compile(r"(gymnasium\.wrappers(\.\w+)*|lightning_rl\.envs\.wrappers)[.:]\w+")


def make_source(data: dict[str, Any]) -> EnvSource:
    for name, value in data.items():
        if value is not None and not fits(hint := options_of(EnvSource)[name].annotation, value):
            raise wrong_type(f"data.{name}", hint, value)
    if data.get("env") is None:
        raise ConfigError("Name an environment with --data.env.")
    return EnvSource.from_options(data)


def run_source(data: dict[str, Any], overrides: dict[str, Any], trust_code: bool) -> EnvSource:
    """The environment of a run's `data` options, under the user's `--data.…` flags."""
    config = {"data": {name: value for name, value in data.items() if name in ENV_OPTIONS}}
    # A checkpoint may come from anyone, and importing a module runs it.
    if not trust_code and (
        code := {k: v for k, v in named_code(config["data"]).items() if k not in overrides}
    ):
        raise ConfigError(
            f"This checkpoint names code to import: {', '.join(x for xs in code.values() for x in xs)}. "
            f"If you trust it, pass --trust_code, or name the code yourself with --{' and --'.join(code)}."
        )
    apply_layer(config, overrides)
    return make_source(config["data"])


def recipe_code(dataset: Any) -> list[str]:
    """The functions that recording a data set would import."""
    listed = dataset.get("policies", ()) if isinstance(dataset, dict) else ()
    names = (part.get("policy", "random") if isinstance(part, dict) else part for part in listed)
    return [str(name) for name in names if name != "random"]


def named_code(data: dict[str, Any]) -> dict[str, list[str]]:
    """What making the environment of these options would import, by option."""
    env, tasks = str(data.get("env")), read_tasks(data.get("tasks") or ())
    in_tasks = [task.env for task in tasks if task.env and names_code(task.env)]
    found = {
        "data.env": [env] * names_code(env),
        "data.wrappers": _unknown_wrappers(data.get("wrappers") or ()),
        "data.tasks": in_tasks + [path for task in tasks for path in _unknown_wrappers(task.wrappers)],
    }
    return {option: paths for option, paths in found.items() if paths}


def _unknown_wrappers(listed: Sequence[Any]) -> list[str]:
    paths = [str(path) for one in listed for path in (one if isinstance(one, dict) else [one])]
    return [path for path in paths if not _is_known_wrapper(path)]


def _is_known_wrapper(path: str) -> bool:

    # Those modules also expose whatever they import, so the name alone is not enough.
    found = KNOWN_WRAPPER.fullmatch(path) and not re.search(r"\.py[.:]", path) and import_object(path)
    return isinstance(found, type) and issubclass(found, gym.Wrapper | gym.vector.VectorWrapper)
