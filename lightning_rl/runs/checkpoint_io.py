"""Writing checkpoints whole, and reading them without running anything."""

import errno
import os
import pickle
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins.io import CheckpointIO

from lightning_rl.errors import CheckpointError
from lightning_rl.runs.folder import check_format, replacing


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Tensors and plain data only. Mapped, so that a replay costs no memory until it is used."""
    try:
        # torch ignores the archive's checksums, and would load flipped bits as weights.
        with zipfile.ZipFile(path) as archive:
            if (member := archive.testzip()) is not None:
                raise ValueError(f"the checksum of {member} is wrong")
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=os.name == "posix")
    except FileNotFoundError:
        raise CheckpointError(f"There is no checkpoint {path}.") from None
    except Exception as error:
        pickled = isinstance(error, pickle.UnpicklingError)
        reason = "it holds pickled objects, which are never loaded" if pickled else str(error).split(". ")[0]
        raise CheckpointError(
            f"{path} is damaged or not a checkpoint: {reason}. Restore it from a copy, or start a new run "
            "from another checkpoint with --init_from."
        ) from error
    check_format(checkpoint.get("format_version") if isinstance(checkpoint, dict) else None, path)
    return checkpoint


@contextmanager
def failing_clearly(path: Path) -> Iterator[None]:
    """Around the writing of a checkpoint, or of a part of one."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        # torch replaces a failed write's error with one of its own.
        cause = error if isinstance(error, OSError) else error.__context__
        reason = os.strerror(cause.errno or errno.EIO) if isinstance(cause, OSError) else error
        raise CheckpointError(f"Cannot write {path}: {reason}. The previous checkpoint is whole.") from error


class AtomicCheckpointIO(CheckpointIO):
    """Lightning's own stages a save in the temp folder, so its move is not atomic, and hides some errors."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: dict[str, Any] | None = None
    ) -> None:
        """`storage_options` are further entries: callbacks get no say in a weights-only checkpoint."""
        with failing_clearly(Path(path)), replacing(Path(path)) as file:
            torch.save(checkpoint | (storage_options or {}), file)

    def load_checkpoint(
        self, path: str | Path, map_location: object = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        return read_checkpoint(Path(path))

    def remove_checkpoint(self, path: str | Path) -> None:
        Path(path).unlink(missing_ok=True)
