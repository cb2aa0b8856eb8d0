"""Holding back a request to stop until the round is over."""

import os
import signal
import threading
from types import FrameType
from typing import Any

from lightning.pytorch import Trainer

from lightning_rl.backend.lightning_internals import drop_signal_handlers
from lightning_rl.backend.signals import STOP_SIGNALS


class Interrupted(SystemExit):
    """Raised by `fit` after a signal, once the run is saved. Its code is the shell's, 128 + the signal."""


class StopSignals:
    """Between `hold` and `release`, a stop signal is only noted in `received`."""

    def __init__(self) -> None:
        self.received: int | None = None
        self._previous: dict[int, Any] = {}

    def hold(self, announce: bool) -> None:
        self.received, self._announce = None, announce
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._note) for number in STOP_SIGNALS}

    def _note(self, number: int, frame: FrameType | None) -> None:
        if number == self.received == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = number
        if number == signal.SIGINT and self._announce:  # Not `print`, which the signal may have interrupted.
            os.write(2, b"\nSaving at the end of this round. Press Ctrl-C again to stop at once.\n")

    def override_lightning(self, trainer: Trainer) -> None:
        """Remove the handler that Lightning adds after `setup`: it exits with 0, and before our save."""
        if self._previous:
            drop_signal_handlers(trainer)

    def release(self, trainer: Trainer) -> None:
        self.override_lightning(trainer)
        previous, self._previous = self._previous, {}
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
