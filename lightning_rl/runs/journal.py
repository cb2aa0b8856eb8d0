"""`metrics.jsonl`: the run's own record of every logged point, from which MLflow is fed."""

import json
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any


def read_entries(path: Path, offset: int = 0) -> Iterator[tuple[dict[str, Any], int]]:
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
            yield entry, offset


def read_curve(path: Path, metric: str) -> list[tuple[int, float]]:
    """One metric as (step, value) points."""
    entries = (entry for entry, _ in read_entries(path) if metric in entry["metrics"])
    return [(entry["step"], entry["metrics"][metric]) for entry in entries]


class Journal:
    """Appends points, each (metric, step) once: a killed run repeats the steps since its last checkpoint."""

    def __init__(self, path: Path) -> None:
        self._logged_until: dict[str, int] = {}
        end = 0
        for entry, end in read_entries(path):  # noqa: B007
            self._logged_until |= dict.fromkeys(entry["metrics"], entry["step"])
        self._file = path.open("ab", buffering=0)
        self._file.truncate(end)  # A kill can leave half a line.

    def write(self, metrics: Mapping[str, float], step: int, seconds: float) -> None:
        new = {name: value for name, value in metrics.items() if step > self._logged_until.get(name, -1)}
        if new:
            self._logged_until |= dict.fromkeys(new, step)
            entry = {"step": step, "time": time.time(), "seconds": round(seconds, 3), "metrics": new}
            line = json.dumps(entry).encode() + b"\n"
            while line:  # A filling disk takes part of a line, and fails only on the rest.
                line = line[self._file.write(line) :]

    def close(self) -> None:
        self._file.close()
