"""Markdown tables, and JSON files of the raw figures."""

import json
import os
import platform
import re
import shlex
import statistics
import sys
from collections.abc import Iterable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

RESULTS = Path(__file__).parent / "results"
#: Unlike the results, these are in the repository, so that the docs' tables are redrawn without training.
RECORDED = Path(__file__).parent / "recorded"
IMAGES = Path(__file__).resolve().parents[1] / "docs" / "images"
LABELS = {"ours": "lightning_rl", "sb3": "Stable-Baselines3", "sbx": "SBX"}


def spread(values: Sequence[float], spec: str = ",.0f") -> str:
    """`median (lowest to highest)`."""
    median = format(statistics.median(values), spec)
    return median if len(values) == 1 else f"{median} ({min(values):{spec}} to {max(values):{spec}})"


def listing(values: Iterable[float | None], spec: str = ".1f") -> str:
    return ", ".join("unsolved" if value is None else format(value, spec) for value in values)


def mean_and_each(values: Sequence[Any], spec: str) -> str:
    """`mean (each seed)`, where None is an unsolved seed."""
    mean = None if None in values else statistics.fmean(values)
    return f"{listing([mean], spec)} ({listing(values, spec)})"


def images(as_published: bool) -> Path:
    """The folder for figures. Only a run like the published one may replace those in the docs."""
    return IMAGES if as_published else RESULTS


def table(rows: Sequence[dict[str, str]]) -> str:
    """Columns come in the order they first appear; a row may leave some out."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, ["---"] * len(columns), *([row.get(column, "") for column in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def progress(message: str) -> None:
    # Standard output holds only the report, so it can be redirected into a page.
    print(message, file=sys.stderr, flush=True)


def hardware() -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return {
        "cpu": model[1] if model else platform.processor() or platform.machine(),
        "cores": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
        "memory_gib": round(psutil.virtual_memory().total / 2**30),
        "system": platform.system(),
        "python": platform.python_version(),
        "torch": metadata.version("torch"),
    }


def publish(name: str, rows: Sequence[dict[str, str]], runs: Any, notes: Iterable[str]) -> None:
    """Print the table with its notes, and write `results/<name>.json`."""
    machine = hardware()
    summary = "{cpu}, {cores} cores, {memory_gib} GiB; {system}, Python {python}, torch {torch}."
    text = "\n\n".join([table(rows), *notes, summary.format(**machine)])
    command = shlex.join(["python", "-m", f"benchmarks.{name}", *sys.argv[1:]])
    RESULTS.mkdir(exist_ok=True)
    record = {"command": command, "hardware": machine, "markdown": text, "runs": runs}
    (RESULTS / f"{name}.json").write_text(json.dumps(record, indent=1) + "\n")
    print(text)
