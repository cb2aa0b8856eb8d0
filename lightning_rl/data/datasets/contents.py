"""What a file of steps holds, whatever its format, and a view of it with one row for each step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np


class Array(Protocol):
    """Indexed by `...`, or by an array of places for each leading axis."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...

    def __getitem__(self, index: Any, /) -> np.ndarray: ...


@dataclass
class Contents:
    #: By key, such as `actions` or `observations/goal`, the arrays that hold it side by side.
    arrays: dict[str, list[Array]]
    #: The file's own names for them.
    names: dict[str, list[str]]
    #: Sentences that follow the file's name in a notice.
    remarks: list[str]
    #: For a table: the number that a user sees beside each row, and which rows hold only an observation.
    numbers: np.ndarray | None = None
    closing: np.ndarray | None = None

    def place(self, row: int) -> str:
        return f"row {row if self.numbers is None else self.numbers[row]:,}"


class Rows:
    """Arrays side by side, with their leading `axes` as one: all copies' first step, then their second."""

    def __init__(self, parts: Sequence[Array], axes: Sequence[str]) -> None:
        self._parts, self._axes = parts, axes
        first, lead = parts[0].shape, len(axes)
        self.copies = first[1 - axes.index("steps")] if 1 < lead <= len(first) else 1
        self.size = math.prod(first[:lead]) if first else 0
        joined = (sum(math.prod(part.shape[lead:]) for part in parts),)
        #: Of one row.
        self.shape = first[lead:] if len(parts) == 1 else joined
        self.dtype = np.result_type(*(part.dtype for part in parts))

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        step, copy = np.divmod(rows, self.copies)
        index = tuple(step if axis == "steps" else copy for axis in self._axes)
        taken = [part[index] for part in self._parts]
        return taken[0] if len(taken) == 1 else np.concatenate([x.reshape(len(rows), -1) for x in taken], 1)

    def whole(self) -> np.ndarray:
        """For what has one value a step."""
        values = self._parts[0][...]
        return (values if self._axes[0] == "steps" else values.swapaxes(0, 1)).ravel()
