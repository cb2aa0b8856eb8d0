"""The files beside `last.ckpt` that hold a large replay. Each is written once, and never changed.

A segment is some arrays' bytes and then a checksum. That covers its name too, which no other segment ever
has, so a checkpoint can vouch for a segment before it is written.
"""

import contextlib
import math
import os
import re
import secrets
import zlib
from collections.abc import Callable, Container, Sequence
from pathlib import Path

import numpy as np

from lightning_rl.errors import CheckpointError
from lightning_rl.runs.checkpoint_io import failing_clearly
from lightning_rl.runs.folder import replacing

NAME = re.compile(r"[0-9a-f]{16}\.seg")
CHECKSUM_BYTES = 4
Content = Callable[[], Sequence[np.ndarray]]


def new_name() -> str:
    return f"{secrets.token_hex(8)}.seg"


def names_in(folder: Path) -> set[str]:
    try:
        return set(os.listdir(folder))
    except OSError:  # Reading or writing a segment will say what is wrong.
        return set()


def _bytes(array: np.ndarray) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def _checksum(name: str, arrays: Sequence[np.ndarray]) -> bytes:
    checksum = zlib.crc32(name.encode())
    for array in arrays:
        checksum = zlib.crc32(_bytes(array), checksum)
    return checksum.to_bytes(CHECKSUM_BYTES, "little")


def write(folder: Path, name: str, arrays: Sequence[np.ndarray]) -> None:
    """The file has its name only once all of it is on the disk."""
    with failing_clearly(folder / name), replacing(folder / name) as file:
        file.writelines([*map(_bytes, arrays), _checksum(name, arrays)])


def read(folder: Path, name: str, rows: int, forms: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Arrays of this many rows, and otherwise like `forms`."""
    if not (isinstance(name, str) and NAME.fullmatch(name)):
        raise CheckpointError(f"The checkpoint is damaged: {name!r} is not the name of a replay's segment.")
    path, row_bytes = folder / name, sum(form.itemsize * math.prod(form.shape[1:]) for form in forms)
    try:
        if path.stat().st_size == rows * row_bytes + CHECKSUM_BYTES:
            arrays = [np.empty((rows, *form.shape[1:]), form.dtype) for form in forms]
            with path.open("rb") as file:
                for array in arrays:
                    file.readinto(_bytes(array))
                if file.read() == _checksum(name, arrays):
                    return arrays
        problem = "is damaged"
    except FileNotFoundError:
        problem = "is missing"
    except OSError as error:
        problem = f"cannot be read ({error.strerror})"
    raise CheckpointError(
        f"{path} {problem}, and it holds part of the checkpoint's replay. Restore the whole of "
        f"{folder.parent} from a copy, or start a new run from these weights with --init_from."
    )


def prune(folder: Path, keep: Container[str]) -> None:
    """Delete every other segment, and the parts that a kill has left of any."""
    for name in names_in(folder):
        if name not in keep and NAME.fullmatch(name.removeprefix(".").removesuffix(".partial")):
            with contextlib.suppress(OSError):  # The next save tries again.
                (folder / name).unlink()
