"""Ending a program that is stuck in native code, where no Python handler hears a second signal.

Python's C handler still writes each signal's number to the wake-up descriptor, which another process reads.
"""

import contextlib
import math
import os
import signal
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection

from lightning_rl.backend.processes import Child
from lightning_rl.backend.signals import ECHO_SECONDS, STOP_SIGNALS

#: After the second signal: how long Python has to notice it, and if it has, to end by itself.
NOTICE_SECONDS, EXIT_SECONDS = 2.0, 30.0
#: No signal has this number.
NOTICED = b"\0"
_watching: list[Child] = []


@contextlib.contextmanager
def guarded() -> Iterator[None]:
    """For the main thread of a program of ours: an event loop would want the descriptor for itself."""
    if os.name != "posix":
        yield
        return
    _watching.append(child := Child("service", _watch, os.getpid()))
    os.set_blocking(child.pipe.fileno(), False)
    before = signal.set_wakeup_fd(child.pipe.fileno(), warn_on_full_buffer=False)
    try:
        yield
    finally:
        signal.set_wakeup_fd(before)
        _watching.pop().kill()


def note_exiting() -> None:
    for child in _watching:
        with contextlib.suppress(OSError):
            os.write(child.pipe.fileno(), NOTICED)


def _watch(pipe: Connection, parent: int) -> None:
    first = second = math.inf
    patience = NOTICE_SECONDS
    while time.monotonic() < second + patience:
        if pipe.poll(0.1):
            byte, now = os.read(pipe.fileno(), 1), time.monotonic()
            if not byte:
                return
            if byte == NOTICED:
                second, patience = min(second, now), EXIT_SECONDS
            elif byte[0] in STOP_SIGNALS:
                first, second = min(first, now), min(second, now if now > first + ECHO_SECONDS else math.inf)
    if os.getppid() == parent:
        os.kill(parent, signal.SIGKILL)
