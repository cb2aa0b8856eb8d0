"""What the steady rates leave out: commands that should answer at once, and updates late in a run."""

import itertools
import statistics
import subprocess
import sys
import time

from benchmarks import launch, report
from benchmarks.workloads import FIRST_SEED
from lightning_rl.runs.folder import RunFolder
from lightning_rl.runs.journal import read_curve

#: Each with its exit code.
COMMANDS = {"--help": 0, "fit --help": 0, "presets": 0, "--model.gama 0.9": 2}
LATE_STEPS, WINDOW = 22_000, 2_000


def seconds_of(line: str, code: int) -> float:
    start, command = time.perf_counter(), [sys.executable, "run.py", *line.split()]
    done = subprocess.run(command, cwd=launch.ROOT, env=launch.ENVIRONMENT, capture_output=True, text=True)
    if done.returncode != code:
        raise launch.RunFailed(f"{line} exited with {done.returncode}:\n{done.stderr}")
    return time.perf_counter() - start


def commands(repeats: int) -> None:
    runs = {line: [seconds_of(line, code) for _ in range(repeats)] for line, code in COMMANDS.items()}
    rows = [{"Command": f"`{line}`", "Seconds": report.spread(each, ".2f")} for line, each in runs.items()]
    report.publish("commands", rows, runs, [])


def late_updates() -> None:
    """Collecting does not change with age, so its time shows how the machine drifted meanwhile."""
    with launch.scratch() as (folder, store):
        launch.run_ours(["--config", "speed/sac", "--steps", LATE_STEPS], FIRST_SEED, folder / "run", store)
        curves = {
            x: read_curve(RunFolder(folder / "run").metrics, f"time/{x}") for x in ("update", "collect")
        }

    def each_step(section: str, end: int) -> str:
        points = [point for point in curves[section] if end - WINDOW <= point[0] <= end]
        slopes = [(b[1] - a[1]) / (b[0] - a[0]) for a, b in itertools.pairwise(points)]
        return f"{1e3 * statistics.median(slopes):.2f}"

    rows = [
        {"SAC's steps": f"{end - WINDOW:,} to {end:,}"} | {f"{x}, ms": each_step(x, end) for x in curves}
        for end in (WINDOW, LATE_STEPS)
    ]
    report.publish("late", rows, curves, [])
