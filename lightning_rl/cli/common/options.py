"""The options that several commands have. No torch here."""

import argparse
from pathlib import Path
from typing import Any

from lightning_rl.cli.common.parser import Parser, boolean
from lightning_rl.config.layers import flag_value
from lightning_rl.config.scalars import unescape, with_counts
from lightning_rl.config.schema import options_of
from lightning_rl.errors import ConfigError
from lightning_rl.runs import store
from lightning_rl.runs.folder import RunFolder
from lightning_rl.runs.request import load_request

RUN_HELP = "a run folder, a checkpoint file or an MLflow run id"
ENV_HELP = """\
  --data.env ID                 a Gymnasium id, module:Id, or a factory's import path
  --data.env_kwargs.KEY VALUE   an argument of the environment
  --data.wrappers '[PATH]'      wrappers, innermost first
  --data.tasks '[TASK]'         variants of the environment
  --data.time_limit N           as for fit; so are .action_bounds, .action_masks, .action_repeat, .autoreset,
                                .info_keys, .raw_returns, .task_id and .vectorization"""


class _Override(argparse.Action):
    """Collects options of `fit` in `overrides`, under their flags' names. `const` is the annotation."""

    def __call__(self, parser: object, options: argparse.Namespace, text: Any, flag: object = None) -> None:
        value = with_counts(flag_value(self.dest, text), self.const)
        options.overrides = options.overrides | {self.dest: unescape(value)}


def add_env_options(parser: Parser) -> None:
    """`ENV_HELP` describes them, and `parse_with_env` reads them."""
    from lightning_rl.envs.source import ENV_OPTIONS, EnvSource  # Only these commands need Gymnasium.

    parser.set_defaults(overrides={})
    for name in ENV_OPTIONS:
        hint = options_of(EnvSource)[name].annotation
        parser.add_argument(f"--data.{name}", action=_Override, const=hint, help=argparse.SUPPRESS)


def parse_with_env(parser: Parser, args: list[str]) -> argparse.Namespace:
    # An environment's arguments may have any name, so they are declared as they come.
    for flag in {arg.partition("=")[0] for arg in args if arg.startswith("--data.env_kwargs.")}:
        parser.add_argument(flag, dest=flag[2:], action=_Override, help=argparse.SUPPRESS)
    return parser.parse(args)


def add_checkpoint_options(parser: Parser) -> None:
    add = parser.add_argument
    add(
        "--checkpoint",
        choices=("last", "best"),
        help="the run's latest checkpoint, or the one that evaluated best; default: `last`",
    )
    add(
        "--trust_code",
        action="store_true",
        help="allow importing the code that the checkpoint names, such as your own classes",
    )


def checkpoint_name(run: str, chosen: str | None) -> str:
    path = Path(run).expanduser()
    if not path.is_file():
        return chosen or "last"
    if chosen:
        raise ConfigError(f"--checkpoint chooses within a run, and {path} is one checkpoint already.")
    return path.stem


def add_store_option(parser: Parser) -> None:
    about = "the MLflow store; default: `MLFLOW_TRACKING_URI`, else a run folder's own, else `./mlflow.db`"
    parser.add_argument("--mlflow.tracking_uri", dest="tracking_uri", metavar="URI", help=about)


def add_mlflow_options(parser: Parser) -> None:
    """Those that `mlflow_settings` reads."""
    add = parser.add_argument
    add_store_option(parser)
    add(
        "--mlflow.experiment",
        dest="mlflow_experiment",
        metavar="NAME",
        help="the experiment for a result that gets an MLflow run of its own; "
        "default: the source run's experiment, else `lightning_rl`",
    )
    add(
        "--mlflow.enabled",
        dest="mlflow_enabled",
        type=boolean,
        metavar="BOOL",
        help="whether to log the result to MLflow; default: true, unless the run was kept out of it",
    )


def mlflow_settings(options: argparse.Namespace, folder: RunFolder | None) -> dict[str, Any]:
    """Where a result about the run in `folder` is logged: as asked, else as the run was."""
    request = load_request(folder) if folder else {}
    enabled, experiment = options.mlflow_enabled, options.mlflow_experiment
    if experiment is not None and not experiment.strip():
        raise ConfigError("--mlflow.experiment needs a name.")
    if enabled is None:  # A run that was kept out of MLflow stays out, until `sync` or an option says so.
        kept_out = request.get("current", {}).get("mlflow.enabled") is False
        enabled = not kept_out or bool(options.tracking_uri or (folder and folder.delivered.exists()))
    return {
        "enabled": enabled,
        "tracking_uri": store.resolve_uri(options.tracking_uri, request),
        "experiment": experiment or request.get("experiment", store.DEFAULT_EXPERIMENT),
    }
