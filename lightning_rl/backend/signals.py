"""The signals that ask a run to stop, and who hears them."""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing import resource_tracker
from typing import Any, cast

STOP_SIGNALS = [x for x in signal.Signals if x.name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP")]
#: Signals closer together than this are one request: `timeout` signals its child and then the whole group.
ECHO_SECONDS = 0.5


@contextlib.contextmanager
def handling(number: int, handler: Any) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, before)


@contextmanager
def signals_held() -> Iterator[None]:
    """Processes started in here inherit the mask, so no signal kills them before they can ignore it."""
    if sys.platform == "win32":
        yield
        return
    resource_tracker.ensure_running()  # Starting it later would clear the mask.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def ignore_signals() -> None:
    """In a process that was started under `signals_held`."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def outlast_signals() -> None:
    """Unlike ignoring them, this is not inherited by the programs that we start."""
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)


def is_signal_exit(error: BaseException) -> bool:
    """Whether it is the exit of a signal's handler. Shells report a signal as 128 + its number."""
    return isinstance(error, SystemExit) and isinstance(error.code, int) and error.code > 128


def signal_main_thread(number: int) -> None:
    """Sent to the process, it could land in another thread and leave this one asleep."""
    if hasattr(signal, "pthread_kill"):
        signal.pthread_kill(cast(int, threading.main_thread().ident), number)
    else:
        signal.raise_signal(number)
