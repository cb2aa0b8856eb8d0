"""Environment processes that outlast a signal to their group, since the parent's last save needs them."""

import signal
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing import resource_tracker
from typing import Any

from gymnasium.vector import AsyncVectorEnv, async_vector_env

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]


def start_workers(makers: Sequence[Callable[[], Any]], **options: Any) -> AsyncVectorEnv:
    # Gymnasium prints a worker's traceback as warnings, before raising the error that we report.
    warnings.filterwarnings("ignore", ".*ERROR: ", module="gymnasium")
    with _signals_held():
        return AsyncVectorEnv(makers, context="spawn", worker=_work, **options)


@contextmanager
def _signals_held() -> Iterator[None]:
    """Workers started in here inherit the mask, so no signal kills them before they can ignore it."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    resource_tracker.ensure_running()  # Starting it later would clear the mask.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _work(*args: Any) -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    with suppress(BrokenPipeError):  # The parent was killed.
        async_vector_env._async_worker(*args)
