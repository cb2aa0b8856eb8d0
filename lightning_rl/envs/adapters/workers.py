"""One process per environment."""

import functools
import os
import random
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, cast

from gymnasium import Env
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from lightning_rl.backend.processes import become_helper
from lightning_rl.backend.signals import signals_held
from lightning_rl.envs.making import silence_construction
from lightning_rl.envs.seeding import SEEDS, seed_globals


def hush_workers() -> None:
    # Gymnasium prints a worker's traceback as warnings, before raising the error that we report.
    warnings.filterwarnings("ignore", ".*ERROR: ", module="gymnasium")


def start_workers(makers: Sequence[Callable[[], Any]], **options: Any) -> AsyncVectorEnv:
    hush_workers()
    with signals_held():
        return AsyncVectorEnv(seeded(makers, become_helper), context="spawn", **options)


def seeded(makers: Sequence[Callable[[], Any]], *steps: Callable[[], None]) -> list[Callable[[], Any]]:
    """Makers that first seed the global generators of another process, from this one's, and take `steps`."""
    return [functools.partial(_make, make, random.randrange(SEEDS), os.getpid(), steps) for make in makers]


def _make(make: Callable[[], Any], seed: int, parent: int, steps: Sequence[Callable[[], None]]) -> Any:
    if os.getpid() != parent:  # One is also made here, to learn its spaces.
        seed_globals(seed)
        silence_construction()
        for step in steps:
            step()
    return make()


def stop_workers(vector: AsyncVectorEnv) -> None:
    # Gymnasium's own close waits forever for a stuck worker, and fails on a dead one.
    for pipe in vector.parent_pipes:
        with suppress(OSError, AttributeError):
            pipe.send(("close", None))
    for process in vector.processes:
        process.join(5)
        process.kill()
    vector.closed = True


def in_each(vector: SyncVectorEnv | AsyncVectorEnv, function: Callable[..., Any], *args: Any) -> list[Any]:
    """`function(env, *args)` for each copy, in the process where it lives."""
    if isinstance(vector, SyncVectorEnv):
        return [function(env, *args) for env in vector.envs]
    return list(vector.call(cast(str, _Door()), function, *args))


class _Door:
    """A worker that we did not start can only be asked for a method. Unpickled, this adds and names one."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _open_door, ()


def _open_door() -> str:
    Env.lightning_rl_call = lambda env, function, *args: function(env, *args)  # type: ignore[attr-defined]
    return "lightning_rl_call"
