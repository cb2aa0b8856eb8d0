"""One process per environment."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from gymnasium.vector import AsyncVectorEnv, async_vector_env

from lightning_rl.processes import die_with_parent, ignore_signals, signals_held


def start_workers(makers: Sequence[Callable[[], Any]], **options: Any) -> AsyncVectorEnv:
    # Gymnasium prints a worker's traceback as warnings, before raising the error that we report.
    warnings.filterwarnings("ignore", ".*ERROR: ", module="gymnasium")
    with signals_held():
        return AsyncVectorEnv(makers, context="spawn", worker=_work, **options)


def _work(*args: Any) -> None:
    ignore_signals()
    die_with_parent()
    with suppress(BrokenPipeError):  # The parent was killed.
        async_vector_env._async_worker(*args)
