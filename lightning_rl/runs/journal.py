"""`metrics.jsonl`: the run's own record of every logged point, from which MLflow is fed."""

import json
import os
import time
import zlib
from collections.abc import Generator, Mapping
from pathlib import Path
from typing import Any

from lightning_rl.runs.folder import write_bytes


def read_entries(path: Path, offset: int = 0) -> Generator[tuple[dict[str, Any], int], None, None]:
    """Each whole line from a byte offset on, with the offset after it.

    An entry has `step`, `time` (Unix seconds), `seconds` (since the run began) and `metrics`.
    """
    if not path.exists():
        return
    with path.open("rb") as file:
        file.seek(offset)
        for line in file:
            if not line.endswith(b"\n"):
                return
            offset += len(line)
            try:
                entry = json.loads(line)
            except ValueError:
                continue  # A power cut can garble a line; the others are still good.
            if isinstance(entry, dict) and entry.keys() >= {"step", "metrics"}:
                yield entry, offset


def read_curve(path: Path, metric: str) -> list[tuple[int, float]]:
    """One metric as (step, value) points."""
    entries = (entry for entry, _ in read_entries(path) if metric in entry["metrics"])
    return [(entry["step"], entry["metrics"][metric]) for entry in entries]


def rewind(path: Path, mark: Mapping[str, int] | None, step: int) -> None:
    """Drop what was logged after a checkpoint: by its `mark` if the file has that, else by its step."""
    content = path.read_bytes() if path.exists() else b""
    if mark and zlib.crc32(content[: mark["size"]]) == mark["checksum"]:
        kept = content[: mark["size"]]
    else:
        ends = (end for entry, end in read_entries(path) if entry["step"] <= step)
        kept = b"".join(content[content.rfind(b"\n", 0, end - 1) + 1 : end] for end in ends)
    if kept != content:
        write_bytes(path, kept)


class Journal:
    """Appends points, each (metric, step) once."""

    def __init__(self, path: Path) -> None:
        self._logged_until: dict[str, int] = {}
        end = 0
        for entry, end in read_entries(path):  # noqa: B007
            self._logged_until |= dict.fromkeys(entry["metrics"], entry["step"])
        self._file = path.open("ab", buffering=0)
        self._file.truncate(end)  # A kill can leave half a line.
        self._size, self._checksum = end, zlib.crc32(path.read_bytes())

    def write(self, metrics: Mapping[str, float], step: int, seconds: float) -> None:
        new = {name: value for name, value in metrics.items() if step > self._logged_until.get(name, -1)}
        if new:
            self._logged_until |= dict.fromkeys(new, step)
            entry = {"step": step, "time": time.time(), "seconds": round(seconds, 3), "metrics": new}
            line = json.dumps(entry).encode() + b"\n"
            self._size, self._checksum = self._size + len(line), zlib.crc32(line, self._checksum)
            while line:  # A filling disk takes part of a line, and fails only on the rest.
                line = line[self._file.write(line) :]

    def mark(self) -> dict[str, int]:
        """The present end, for a checkpoint to `rewind` to. All before it is on the disk."""
        os.fsync(self._file.fileno())
        return {"size": self._size, "checksum": self._checksum}

    def close(self) -> None:
        self._file.close()
