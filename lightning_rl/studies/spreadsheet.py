"""CSV files that a spreadsheet opens safely."""

import csv
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lightning_rl.runs.folder import write_text
from lightning_rl.studies.configs import show, without
from lightning_rl.studies.results import Run

SUMMARY = ("env_steps", "updates", "solved_at_step", "wall_seconds", "mlflow_run_id")


def _cell(value: object) -> str:
    """A spreadsheet runs text that starts like a formula; an apostrophe keeps it text."""
    if isinstance(value, str) and (value[:1] in ("\t", "\r") or value.lstrip()[:1] in ("=", "+", "-", "@")):
        return f"'{value}"
    return "" if value is None else show(value)


def write_rows(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    columns = list(dict.fromkeys(name for row in rows for name in row))
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_cell, columns))
    writer.writerows([_cell(row.get(name)) for name in columns] for row in rows)
    write_text(path, text.getvalue())


def write_runs(path: Path, groups: Mapping[str, Sequence[Run]]) -> None:
    """One row per run: how it ended, its options and its last metrics."""
    rows = [
        {"group": label, "run": run.source, "status": run.status}
        | {name: run.summary.get(name) for name in SUMMARY}
        | without(run.options, ("mlflow",))
        | run.summary.get("metrics", {})
        for label, runs in groups.items()
        for run in runs
    ]
    write_rows(path, rows)
