"""The arrays of an `.npz` or HDF5 file, none of which is loaded whole unless it is asked for whole."""

import math
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import h5py
import numpy as np

from lightning_rl.data.datasets import table
from lightning_rl.data.datasets.columns import LABELS, VECTORS, Columns, role_of
from lightning_rl.data.datasets.contents import Array, Contents
from lightning_rl.data.datasets.writing import Unusable

D4RL = ("observations", "actions", "rewards", "terminals")
Spare = Callable[[], IO[bytes]]


class _Packed:
    """An array in an `.npz`. numpy would load it whole, so it is unpacked to a file when first read."""

    def __init__(self, archive: zipfile.ZipFile, member: str, spare: Spare) -> None:
        self._archive, self._member, self._spare = archive, member, spare
        formats = np.lib.format
        with archive.open(member) as file:
            old = formats.read_magic(file) == (1, 0)
            header = formats.read_array_header_1_0(file) if old else formats.read_array_header_2_0(file)
            self.shape, self._fortran, self.dtype = header
            self._offset = file.tell()

    @cached_property
    def _mapped(self) -> np.ndarray:
        with self._archive.open(self._member) as file:
            shutil.copyfileobj(file, copy := self._spare())
        copy.flush()
        return np.memmap(copy, self.dtype, "r", self._offset, self.shape, "CF"[self._fortran])  # type: ignore[call-overload]

    def __getitem__(self, index: Any) -> np.ndarray:
        return np.asarray(self._mapped[index])


class _Stored:
    """An array in an HDF5 file. h5py is slow to pick scattered rows, so those come from a flat copy."""

    def __init__(self, dataset: h5py.Dataset, spare: Spare) -> None:
        self._dataset, self._spare = dataset, spare
        self.shape: tuple[int, ...] = dataset.shape or ()
        self.dtype = np.dtype("S") if h5py.check_string_dtype(dataset.dtype) else dataset.dtype

    @cached_property
    def _mapped(self) -> np.ndarray:
        row_bytes = self.dtype.itemsize * math.prod(self.shape[1:])
        copy, size = self._spare(), max(table.CHUNK_BYTES // row_bytes, 1)
        for start in range(0, self.shape[0], size):
            copy.write(self._dataset[start : start + size].tobytes())
        copy.flush()
        return np.memmap(copy, self.dtype, "r", 0, self.shape)

    def __getitem__(self, index: Any) -> np.ndarray:
        if index is ...:
            return self._dataset[...]
        if len(index) == 1 and len(rows := index[0]) and np.ptp(rows) < 8 * len(rows):
            return self._dataset[rows.min() : rows.max() + 1][rows - rows.min()]
        return np.asarray(self._mapped[index])


@contextmanager
def open_arrays(path: Path, columns: Columns, scratch: Path | None) -> Iterator[Contents]:
    """Copies go in `scratch`, or else where the system keeps temporary files."""
    with ExitStack() as stack:

        def spare() -> IO[bytes]:
            return stack.enter_context(tempfile.TemporaryFile(dir=scratch))

        found: dict[str, Array]
        if h5py.is_hdf5(path):
            items = dict[str, Any]()
            stack.enter_context(h5py.File(path, "r")).visititems(items.__setitem__)
            found = {name: _Stored(x, spare) for name, x in items.items() if isinstance(x, h5py.Dataset)}
        elif zipfile.is_zipfile(path):
            archive = stack.enter_context(zipfile.ZipFile(path))
            members = [name for name in archive.namelist() if name.endswith(".npy")]
            found = {name[:-4]: _Packed(archive, name, spare) for name in members}
        else:
            raise Unusable(
                "it is neither a whole .npz file nor an HDF5 file, and a table's name ends in .csv, .tsv or "
                ".parquet"
            )
        yield _contents(found, columns)


def _contents(found: dict[str, Array], columns: Columns) -> Contents:
    if any(name.startswith("episode_0/") for name in found):
        raise Unusable("it is a part of a Minari data set. Name the folder that holds it")
    if found.keys() >= {"obs", "acts", "indices", "terminal"}:  # As `imitation` saves trajectories.
        columns = replace(columns, given={"episode_ends": ["indices"]} | columns.given)
    is_d4rl = set(map(role_of, found)) >= set(D4RL)

    def may_guess(role: str, name: str) -> bool:
        if name == role and role in (*D4RL, "timeouts", "next_observations", "tasks"):
            return True
        if role in ("steps", "copies") or (name not in found and role not in VECTORS):
            return False
        # A file under D4RL's keys may mean anything by others, and with timeouts it needs none.
        if is_d4rl and "rewards" in found:
            return (
                "timeouts" not in found
                and found.get(name, found["rewards"]).shape[:1] == found["rewards"].shape[:1]
            )
        return name not in found or found[name].shape != ()

    names = columns.assign(listed := sorted(found), may_guess)
    for key, held in names.items():
        for name in held:
            whole = role_of(key) == "tasks"
            if found[name].dtype.kind not in ("biuUS" if whole else "biufUS" if key in LABELS else "biuf"):
                raise Unusable(f"{name} holds {found[name].dtype.name}, not {'whole ' * whole}numbers")
    arrays = {key: [found[name] for name in held] for key, held in names.items()}
    return Contents(arrays, names, list(columns.overlooked(listed, names)))
