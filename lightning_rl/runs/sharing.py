"""Changing files that another process reads. Windows will not replace or delete a file that is open."""

import contextlib
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

READERS_BLOCK = sys.platform == "win32"
#: Long enough for a reader to copy a file of some gigabytes.
PATIENCE_SECONDS, POLL_SECONDS = 30.0, 0.05


def _after_readers(change: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while READERS_BLOCK and time.monotonic() < deadline:
        with contextlib.suppress(PermissionError):
            change()
            return
        time.sleep(POLL_SECONDS)
    change()


def move_over(source: Path, target: Path) -> None:
    _after_readers(lambda: os.replace(source, target))


def delete(path: Path) -> None:
    _after_readers(lambda: path.unlink(missing_ok=True))


@contextlib.contextmanager
def for_long_reading(path: Path) -> Iterator[Path]:
    """A file of that name and content, which may stay open without holding up its writer."""
    if not READERS_BLOCK:
        yield path
        return
    with tempfile.TemporaryDirectory() as scratch:
        yield Path(shutil.copyfile(path, Path(scratch, path.name)))
