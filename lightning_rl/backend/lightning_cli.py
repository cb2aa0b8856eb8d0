"""What LightningCLI and jsonargparse have no public way to do."""

import argparse
from typing import Any, NoReturn

from lightning.pytorch.cli import LightningArgumentParser, LightningCLI


class RaisingParser(LightningArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise argparse.ArgumentError(None, message) from ex


def typed_options(parser: argparse.ArgumentParser) -> dict[str, argparse.Action]:
    """By their flags' names."""
    return {action.dest: action for action in parser._actions if hasattr(action, "_typehint")}


def last_group(parser: argparse.ArgumentParser) -> Any:
    return parser._action_groups[-1]


def hint_of(option: Any) -> Any:
    return option._typehint


def retype(option: Any, hint: object) -> None:
    option._typehint = hint


class UnseededCLI(LightningCLI):
    def _set_seed(self) -> None:
        """The datamodule seeds everything, so that Python users get the same runs."""
