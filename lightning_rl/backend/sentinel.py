"""Reporting and ending a program that is stuck in native code, where no Python thread or handler runs.

Python's C handler still writes each signal's number to the wake-up descriptor, which another process reads.
That process also asks for the stack, by a signal. `faulthandler`'s own timer would read it from another
thread, which crashes a program that is running again, as after Ctrl-Z and `fg`.
"""

import contextlib
import faulthandler
import math
import os
import signal
import sys
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection

from lightning_rl.backend.processes import Child
from lightning_rl.backend.signals import ECHO_SECONDS, STOP_SIGNALS

#: After the second signal: how long Python has to notice it, and if it has, to end by itself.
NOTICE_SECONDS, EXIT_SECONDS = 2.0, 30.0
POLL_SECONDS = 0.1
#: No signal has this number.
NOTICED = b"\0"
#: Nor have these. `AT_EASE` + n promises another word within `STRETCH` ** (n − 1) seconds.
AT_EASE, STRETCH = 128, 1.2
_watching: list[Child] = []


@contextlib.contextmanager
def guarded() -> Iterator[None]:
    """For the main thread of a program of ours: an event loop would want the descriptor for itself."""
    if sys.platform == "win32":
        yield
        return
    _watching.append(child := Child("service", _watch, os.getpid()))
    os.set_blocking(child.pipe.fileno(), False)
    before = signal.set_wakeup_fd(child.pipe.fileno(), warn_on_full_buffer=False)
    faulthandler.register(signal.SIGURG, 2, all_threads=False)  # Nothing else heeds this one by default.
    try:
        yield
    finally:
        faulthandler.unregister(signal.SIGURG)
        signal.set_wakeup_fd(before)
        _watching.pop().kill()


def note_exiting() -> None:
    _tell(NOTICED)


def expect_word(seconds: float | None) -> None:
    """Have the main thread's stack printed, unless this is called again within about so long."""
    rank = 0 if seconds is None else 1 + math.ceil(math.log(max(seconds, 1), STRETCH))
    _tell(bytes([min(AT_EASE + rank, 255)]))


def _tell(byte: bytes) -> None:
    for child in _watching:
        with contextlib.suppress(OSError):
            os.write(child.pipe.fileno(), byte)


def _ask_for_stack(parent: int) -> None:
    import psutil

    if sys.platform != "win32" and psutil.Process(parent).status() != psutil.STATUS_STOPPED:
        os.kill(parent, signal.SIGURG)


def _watch(pipe: Connection, parent: int) -> None:
    first = second = polls_left = math.inf
    patience = NOTICE_SECONDS
    while time.monotonic() < second + patience:
        if not pipe.poll(POLL_SECONDS):
            # Counted, since a clock would run on while a whole job is suspended.
            if (polls_left := polls_left - 1) <= 0 and os.getppid() == parent:
                _ask_for_stack(parent)
                polls_left = math.inf
            continue
        byte, now = os.read(pipe.fileno(), 1), time.monotonic()
        if not byte:
            return
        if byte == NOTICED:
            second, patience = min(second, now), EXIT_SECONDS
        elif (rank := byte[0] - AT_EASE) >= 0:
            polls_left = STRETCH ** (rank - 1) / POLL_SECONDS if rank else math.inf
        elif byte[0] in STOP_SIGNALS:
            first, second = min(first, now), min(second, now if now > first + ECHO_SECONDS else math.inf)
    if sys.platform != "win32" and os.getppid() == parent:
        os.kill(parent, signal.SIGKILL)
