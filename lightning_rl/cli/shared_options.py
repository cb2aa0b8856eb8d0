"""The options with which several commands name a run or an environment. No torch here."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_rl.cli.config import NUMBER, parse_number
from lightning_rl.cli.options import flag_value
from lightning_rl.errors import ConfigError, suggest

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
}
ENV_OPTIONS_HELP = """\
  --data.env_kwargs.KEY VALUE   an argument of the environment
  --data.wrappers '[PATH]'      wrappers, innermost first
  --data.tasks '[TASK]'         variants of the environment; and .task_id
  --data.time_limit N           and .action_repeat, .action_masks and .vectorization, as for fit"""


def count(text: str) -> int:
    """A whole number, also as `1e3`."""
    if not NUMBER.match(text) or not isinstance(number := parse_number(text), int):
        raise argparse.ArgumentTypeError(f"{text} is not a whole number")
    return number


def take_env_options(args: list[str]) -> tuple[list[str], dict[str, Any]]:
    """The other arguments, and the `--data.…` flags, whose open-ended names argparse cannot declare."""
    rest, flags, pending = [], {}, iter(args)
    for arg in pending:
        if not arg.startswith("--data."):
            rest.append(arg)
            continue
        name, equals, text = arg[2:].partition("=")
        if name.removeprefix("data.") not in ENV_OPTIONS and not name.startswith("data.env_kwargs."):
            hint = suggest(f"--{name}", (f"--data.{known}" for known in ENV_OPTIONS))
            raise ConfigError(f"This command has no option --{name}.{hint}")
        if not equals and (text := next(pending, "--")).startswith("--"):
            raise ConfigError(f"--{name} needs a value.")
        flags[name] = flag_value(name, text)
    return rest, flags


def make_source(data: dict[str, Any]) -> "EnvSource":
    from lightning_rl.envs.source import EnvSource

    given = {name: value for name, value in data.items() if value is not None}
    for name, value in given.items():
        if type(value) is not ENV_OPTIONS[name][0]:
            raise ConfigError(f"--data.{name} must be {ENV_OPTIONS[name][1]}, but is {value}.")
    if "env" not in given:
        raise ConfigError("Name an environment with --data.env.")
    return EnvSource(**given)


def add_run_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", metavar="RUN", help="a run folder, a checkpoint file or an MLflow run id")
    add("--checkpoint", choices=("last", "best"), help="default: last")
    add("--trust_code", action="store_true", help="allow importing the code that the checkpoint names")


def checkpoint_name(options: argparse.Namespace) -> str:
    path = Path(options.run).expanduser()
    if not path.is_file():
        return options.checkpoint or "last"
    if options.checkpoint:
        raise ConfigError(f"--checkpoint chooses within a run, and {path} is one checkpoint already.")
    return path.stem
