"""Running one contender in its own process, and measuring it from outside."""

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).resolve().parent.parent
WORK = ROOT / "benchmarks" / "work"
#: The peers were installed with their bytecode, so ours may be kept too.
ENVIRONMENT = dict(os.environ) | {"PYTHONDONTWRITEBYTECODE": ""}
POLL_SECONDS = 0.25  # Rare enough to take no noticeable share of a core.


class RunFailed(RuntimeError):
    """A contender exited with an error, or didn't finish."""


@dataclass(frozen=True)
class Finished:
    started_at: float  # Unix seconds
    seconds: float
    peak_mib: float
    stdout: str

    def last_json_line(self) -> dict[str, Any]:
        return json.loads(self.stdout.splitlines()[-1])


class MemoryWatch(threading.Thread):
    """Samples a process tree's resident memory. Shared pages count once for each process."""

    def __init__(self, pid: int) -> None:
        super().__init__(daemon=True)
        self.root = psutil.Process(pid)
        self.seen = {self.root}
        self.peak_bytes = 0
        self.stop = threading.Event()

    def run(self) -> None:
        while not self.stop.wait(POLL_SECONDS):
            with suppress(psutil.Error):
                self.seen.update(self.root.children(recursive=True))
            total = 0
            for process in self.seen:
                with suppress(psutil.Error):
                    total += process.memory_info().rss
            self.peak_bytes = max(self.peak_bytes, total)

    def descendants_busy(self) -> bool:
        for process in self.seen - {self.root}:
            with suppress(psutil.Error):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    return True
        return False


def measure(command: Sequence[object], limit: float | None = None) -> Finished:
    arguments = [str(part) for part in command]
    # Files, not pipes: a pipe stays open until the last descendant exits.
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        started_at, start = time.time(), time.perf_counter()
        process = subprocess.Popen(arguments, cwd=ROOT, stdout=stdout, stderr=stderr, env=ENVIRONMENT)
        watch = MemoryWatch(process.pid)
        watch.start()
        try:
            process.wait(limit)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
            watch.stop.set()
            raise
        seconds = time.perf_counter() - start
        watch.stop.set()
        watch.join()
        # A straggler would take a core from the next contender.
        deadline = time.monotonic() + 30
        while watch.descendants_busy() and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
        stdout.seek(0)
        stderr.seek(0)
        if process.returncode:
            tail = stderr.read()[-4_000:]
            raise RunFailed(f"{' '.join(arguments)} exited with {process.returncode}:\n{tail}")
        return Finished(started_at, seconds, watch.peak_bytes / 2**20, stdout.read())


@contextmanager
def scratch() -> Iterator[tuple[Path, str]]:
    """A folder for runs, and a ready MLflow store. Users create one once, so no timed run pays for it."""
    from lightning_rl.runs.store import open_client

    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary).resolve()
        uri = f"sqlite:///{folder / 'mlflow.db'}"
        open_client(uri)
        yield folder, uri


def run_ours(
    flags: Sequence[object], seed: int, run_dir: Path, store: str
) -> tuple[Finished, dict[str, Any]]:
    """Train with `run.py`; returns the measurement and the run's summary."""
    where = ["--run_dir", run_dir, "--mlflow.tracking_uri", store]
    finished = measure([sys.executable, "run.py", *flags, "--seed", seed, *where])
    summary = json.loads((run_dir / "summary.json").read_text())
    if summary["status"] not in ("finished", "solved"):
        raise RunFailed(f"The run in {run_dir} ended as {summary['status']}.")
    return finished, summary


def run_peer(
    python: str, arguments: Sequence[object], seed: int, limit: float | None = None, module: str = "peers"
) -> tuple[Finished, dict[str, Any]]:
    """Train with that module of this package; returns the measurement and what the peer printed."""
    finished = measure([python, "-m", f"benchmarks.{module}", *arguments, "--seed", seed], limit)
    return finished, finished.last_json_line()


def is_installed(python: str, module: str) -> bool:
    code = f"import importlib.util, sys; sys.exit(importlib.util.find_spec({module!r}) is None)"
    return subprocess.run([python, "-c", code], check=False).returncode == 0
