"""Keeping a replay's large arrays in segments beside a checkpoint."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from lightning_rl.data.replay.ledger import Ledger
from lightning_rl.runs import segments

#: Replays stay inside the checkpoint while all ranks' together are smaller than this.
INLINE_BYTES = 32 * 2**20
#: Small enough to copy in a few milliseconds.
SEGMENT_BYTES = 16 * 2**20
#: What a checkpoint has in place of some arrays: each segment's name and its number of rows, oldest first.
Listing = Sequence[tuple[str, int]]


def _in_order(columns: Mapping[str, Tensor]) -> list[Tensor]:
    """A segment has its rows' indices as int64, and then each column's values in this order."""
    return [columns[name] for name in sorted(columns)]


class Shelf:
    """One rank's segments, for one save or one resume. `borrowed` ones are another run's."""

    def __init__(self, folder: Path, borrowed: bool = False) -> None:
        self.folder, self._borrowed = folder, borrowed
        self._on_disk = segments.names_in(folder)
        #: All that the save names, and those of them that it has yet to write.
        self.names: list[str] = []
        self.unwritten: dict[str, segments.Content] = {}

    def put(self, columns: Mapping[str, Tensor], ledger: Ledger) -> Listing:
        """Plan segments for the rows that have changed."""
        arrays, due = _in_order(columns), ledger.take_due(self._on_disk)
        row_bytes = due.itemsize + sum(array[:1].nbytes for array in arrays)
        most = max(SEGMENT_BYTES // row_bytes, 1)
        for start in range(0, len(due), most):
            name = segments.new_name()
            self.unwritten[name] = ledger.promise(name, due[start : start + most], arrays)
        listing = [(name, rows) for name, rows in ledger.segments.values()]
        self.names += [name for name, _ in listing]
        return listing

    def get(self, listing: Listing, columns: Mapping[str, Tensor], ledger: Ledger) -> None:
        """Fill the columns, with one segment in memory at a time."""
        arrays = _in_order(columns)
        forms = [np.empty(0, np.int64), *(array[:0].numpy(force=True) for array in arrays)]
        for name, count in listing:
            rows, *parts = segments.read(self.folder, name, count, forms)
            for array, part in zip(arrays, parts, strict=True):
                if array.device.type == "cpu":  # NumPy moves whole rows, and torch single bytes.
                    array.numpy()[rows] = part
                else:
                    array.index_copy_(0, *(torch.from_numpy(x).to(array.device) for x in (rows, part)))
            if self._borrowed:
                ledger.note(rows)
            else:
                ledger.enter(name, rows)

    def put_whole(self, array: Tensor) -> Listing:
        """For an array that changes all over between saves, and that the caller will not change."""
        (ledger := Ledger(1)).note(slice(1))
        return self.put({"": array[None]}, ledger)

    def get_whole(self, listing: Listing, array: Tensor) -> Tensor:
        self.get(listing, {"": array[None]}, Ledger(1))
        return array
