"""Signs of life, by which a slow run is told from a stuck one."""

import contextlib
import sys
import traceback
from collections.abc import Iterator


class Pulse:
    def __init__(self) -> None:
        #: Whatever makes progress adds to this.
        self.beats = 0
        #: Above 0 during work that is long by nature, or has a timeout of its own.
        self.excuses = 0

    @contextlib.contextmanager
    def excused(self) -> Iterator[None]:
        self.excuses += 1
        try:
            yield
        finally:
            self.excuses -= 1


#: One for the process, since collectors and compilers know of no run.
PULSE = Pulse()


def stack_of(thread: int, depth: int) -> str:
    """Another thread's innermost calls, as a traceback shows them."""
    return "".join(traceback.format_stack(sys._current_frames()[thread], depth)).rstrip()
