"""Holding back a request to stop until the round is over."""

import contextlib
import os
import select
import signal
import sys
import threading
import time
from types import FrameType
from typing import Any

from lightning.pytorch import Trainer

from lightning_rl.backend.lightning_internals import drop_signal_handlers
from lightning_rl.backend.sentinel import note_exiting
from lightning_rl.backend.signals import ECHO_SECONDS, STOP_SIGNALS


class Interrupted(SystemExit):
    """Raised by `fit` after a signal. Its code is the shell's, 128 + the signal."""


class Abandoned(Interrupted):
    """The same, wherever the run stands, and so without a save."""


class StopSignals:
    """Between `hold` and `release`, the first stop signal is only noted, and a second one raises."""

    def __init__(self) -> None:
        self.received: int | None = None
        self._since = 0.0
        self._previous: dict[int, Any] = {}

    @property
    def held(self) -> bool:
        return bool(self._previous)

    @property
    def waited(self) -> float:
        """Seconds since the first signal; 0 if none has come."""
        return time.monotonic() - self._since if self.received else 0.0

    def hold(self, announce: bool) -> None:
        self.received, self._announce = None, announce
        if threading.current_thread() is threading.main_thread():
            # `nohup` asks for a hang-up to be ignored.
            wanted = [x for x in STOP_SIGNALS if x.name != "SIGHUP" or signal.getsignal(x) != signal.SIG_IGN]
            self._previous = {number: signal.signal(number, self._note) for number in wanted}

    def take(self, number: int) -> None:
        """Note a signal, be it this rank's or another's."""
        if self.received is None:
            self._since, self.received = time.monotonic(), number

    def _note(self, number: int, frame: FrameType | None) -> None:
        if number == self.received == signal.SIGINT:
            note_exiting()
            raise KeyboardInterrupt
        if self.received and self.waited > ECHO_SECONDS:
            note_exiting()
            raise Abandoned(128 + self.received)
        if signal.Signals(number).name == "SIGHUP":
            _leave_dead_terminal()
        if self._announce and self.received is None:
            again = "Press Ctrl-C again" if number == signal.SIGINT else "Send the signal again"
            say(f"\nSaving at the end of this round. {again} to stop at once.")
        self.take(number)

    def override_lightning(self, trainer: Trainer) -> None:
        """Remove the handler that Lightning adds after `setup`: it exits with 0, and before our save."""
        if self._previous:
            drop_signal_handlers(trainer)

    def release(self, trainer: Trainer) -> None:
        self.override_lightning(trainer)
        previous, self._previous = self._previous, {}
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def say(text: str) -> None:
    """Not by `print`, which may be what a signal interrupted, or what is stuck."""
    with contextlib.suppress(OSError):
        os.write(2, f"{text}\n".encode(errors="replace"))


def _leave_dead_terminal() -> None:
    """Or else the next line of progress would raise, and cost the save."""
    if sys.platform == "win32":  # It has no hang-up.
        return
    outputs = select.poll()
    for handle in (1, 2):
        outputs.register(handle, select.POLLHUP | select.POLLERR)
    with open(os.devnull, "wb") as nowhere:
        for handle, _ in outputs.poll(0):
            os.dup2(nowhere.fileno(), handle)
