"""Which rows of a replay have changed since they were saved, and which segment holds each of the others."""

import threading
from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

#: The most rows that segments may hold for each that is still in use.
MOST_STORED = 1.5


class Segment(NamedTuple):
    name: str
    rows: int


class _Excerpt:
    """Rows as they are now. They are copied when the writer reaches them, or sooner if one is to change."""

    def __init__(self, columns: Sequence[Tensor], rows: np.ndarray) -> None:
        self._columns, self._rows, self._lock = columns, rows, threading.Lock()
        self._copies: list[np.ndarray] = []
        if any(column.device.type != "cpu" for column in columns):
            self.secure()  # A second thread's calls to a GPU would spoil the capture of a CUDA graph.

    def secure(self) -> None:
        with self._lock:
            self._copies += [self._copy(column) for column in self._columns]
            self._columns = ()

    def _copy(self, column: Tensor) -> np.ndarray:
        if column.device.type == "cpu":  # torch would start a pool of threads for the writer.
            return column.numpy().take(self._rows, 0)
        return column.index_select(0, torch.from_numpy(self._rows).to(column.device)).numpy(force=True)

    def take(self) -> list[np.ndarray]:
        self.secure()
        copies, self._copies = self._copies, []
        return [self._rows, *copies]


class Ledger:
    """For arrays with the same rows. Whatever writes to them calls `note` first."""

    def __init__(self, size: int) -> None:
        self._changed = np.zeros(size, bool)
        #: The number of the newest segment that has each row; 0 if none has.
        self._home = np.zeros(size, np.int32)
        #: By their numbers, oldest first.
        self.segments: dict[int, Segment] = {}
        self._unwritten: dict[int, _Excerpt] = {}

    def grow(self, extra: int) -> None:
        self._changed, self._home = np.pad(self._changed, (0, extra)), np.pad(self._home, (0, extra))

    def note(self, rows: np.ndarray | slice) -> None:
        """These rows are about to change."""
        if self._unwritten:
            for number in set(self._home[rows].ravel().tolist()):
                if excerpt := self._unwritten.pop(number, None):
                    excerpt.secure()
        self._changed[rows] = True

    def note_span(self, start: int, count: int) -> None:
        """As `note`, for consecutive rows of a ring. `start` counts on past the wrap."""
        start %= len(self._changed)
        self.note(slice(start, start + count))
        if (wrapped := start + count - len(self._changed)) > 0:
            self.note(slice(wrapped))

    def take_due(self, on_disk: Container[str]) -> np.ndarray:
        """The rows to write now. Segments that are missing, or no longer worth keeping, are dropped."""
        in_use = np.bincount(self._home[~self._changed], minlength=max(self.segments, default=0) + 1)
        kept = {n: x for n, x in self.segments.items() if in_use[n] and x.name in on_disk}
        # A ring's segments go out of use whole, but scattered writes would leave a little of each in use.
        spare = (MOST_STORED - 1) * np.count_nonzero(self._changed | (self._home > 0))
        unused = sum(segment.rows - in_use[number] for number, segment in kept.items())
        for number in sorted(kept, key=lambda n: in_use[n] / kept[n].rows):
            if unused <= spare:
                break
            unused -= kept.pop(number).rows - in_use[number]
        dropped, self.segments = list(self.segments.keys() - kept.keys()), kept
        return np.flatnonzero(self._changed | np.isin(self._home, dropped))

    def enter(self, name: str, rows: np.ndarray) -> int:
        """A segment has these rows as they are now. Returns its number."""
        number = next(reversed(self.segments), 0) + 1
        self.segments[number] = Segment(name, len(rows))
        self._home[rows], self._changed[rows] = number, False
        return number

    def promise(
        self, name: str, rows: np.ndarray, columns: Sequence[Tensor]
    ) -> Callable[[], list[np.ndarray]]:
        """Enter a segment that is yet to be written. The result gives its content once, on any thread."""
        number = self.enter(name, rows)
        self._unwritten[number] = excerpt = _Excerpt(columns, rows)

        def content() -> list[np.ndarray]:
            arrays = excerpt.take()
            self._unwritten.pop(number, None)  # Only now, or a write could slip in before the copy.
            return arrays

        return content
