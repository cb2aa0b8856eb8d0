"""Train-and-score runs. Scores do not depend on machine load, so runs go side by side and are kept."""

import argparse
import json
import os
import shutil
import statistics
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks import launch, report

Result = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser, work: Path) -> None:
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="runs at once, one thread each")
    parser.add_argument("--work", type=Path, default=work, help="finished runs here are not repeated")
    parser.add_argument("--fresh", action="store_true", help="discard the selected runs first")


def train_and_score(flags: Sequence[object], env: str, seed: int, run_dir: Path, store: str) -> Result:
    _, summary = launch.run_ours([*flags, "--threads", 1, "--eval.video", "never"], seed, run_dir, store)
    scored = launch.measure([sys.executable, "-m", "benchmarks.evaluate", run_dir, env, "--seed", seed])
    return scored.last_json_line() | {"env_steps": summary["env_steps"]}


def kept(folder: Path) -> Result | None:
    path = folder / "score.json"
    return json.loads(path.read_text()) if path.exists() else None


def run_missing(trials: Mapping[Path, Callable[[], Result]], jobs: int, fresh: bool = False) -> list[Path]:
    """Run each trial whose folder holds no score; returns the folders of those that failed."""

    def succeeds(folder: Path) -> bool:
        if fresh and folder.exists():
            shutil.rmtree(folder)
        if kept(folder) is None:
            try:
                result = trials[folder]()
            except launch.RunFailed as error:
                report.progress(str(error))  # One failure shouldn't cost the hours of runs behind it.
                return False
            result["score"] = statistics.fmean(result["returns"])
            folder.mkdir(parents=True, exist_ok=True)
            partial = folder / "score.partial"
            partial.write_text(json.dumps(result))
            partial.replace(folder / "score.json")
            report.progress(f"{folder}: {result['score']:.1f}")
        return True

    with ThreadPoolExecutor(jobs) as pool:
        return [folder for folder, ok in zip(trials, pool.map(succeeds, trials), strict=True) if not ok]


def exit_on_failures(failed: Sequence[Path]) -> None:
    if failed:
        raise SystemExit("These runs failed:\n" + "\n".join(map(str, failed)))
