"""Train-and-score runs. Scores do not depend on machine load, so runs go side by side and are kept."""

import argparse
import io
import json
import multiprocessing
import os
import shutil
import statistics
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from benchmarks import launch, report
from benchmarks.workloads import EVALUATION_SEED_OFFSET, SCORE_EPISODES
from lightning_rl.errors import LightningRLError
from lightning_rl.runs.folder import write_json

Result = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser, work: Path) -> None:
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="runs at once, one thread each")
    parser.add_argument("--work", type=Path, default=work, help="finished runs here are not repeated")
    parser.add_argument("--fresh", action="store_true", help="discard the selected runs first")


def train(flags: Sequence[object], seed: int, run_dir: Path) -> Result:
    """The run's summary. In this process, since starting one takes as long as the shorter runs do."""
    from lightning_rl.cli.fit import fit
    from lightning_rl.cli.options import read_request

    quiet = ["--mlflow.enabled", "false", "--trainer.enable_progress_bar", "false", "--eval.video", "never"]
    args = [*flags, *quiet, "--threads", 1, "--seed", seed, "--run_dir", run_dir]
    with redirect_stdout(io.StringIO()):
        return fit(read_request(list(map(str, args))))


def train_and_score(flags: Sequence[object], env: str, seed: int, run_dir: Path) -> Result:
    import lightning_rl

    summary = train(flags, seed, run_dir)
    # Never the best checkpoint: picking it would flatter us against the peers' final policies.
    policy = lightning_rl.load_policy(run_dir, "last")
    played = lightning_rl.evaluate_policy(policy, env, SCORE_EPISODES, EVALUATION_SEED_OFFSET + seed)
    return {"returns": [episode.total_reward for episode in played], "env_steps": summary["env_steps"]}


def kept(folder: Path) -> Result | None:
    path = folder / "score.json"
    return json.loads(path.read_text()) if path.exists() else None


def _succeeds(folder: Path, trial: Callable[[], Result]) -> bool:
    try:
        result = trial()
    except (launch.RunFailed, LightningRLError) as error:
        report.progress(str(error))  # One failure shouldn't cost the hours of runs behind it.
        return False
    result["score"] = statistics.fmean(result["returns"])
    write_json(folder / "score.json", result)
    report.progress(f"{folder}: {result['score']:.1f}")
    return True


def run_missing(trials: Mapping[Path, Callable[[], Result]], jobs: int, fresh: bool = False) -> list[Path]:
    """Run each trial whose folder holds no score; returns the folders of those that failed."""
    for folder in trials:
        if fresh and folder.exists():
            shutil.rmtree(folder)
    missing = {folder: trial for folder, trial in trials.items() if kept(folder) is None}
    os.environ["OMP_NUM_THREADS"] = "1"
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        outcomes = pool.map(_succeeds, missing, missing.values())
        return [folder for folder, ok in zip(missing, outcomes, strict=True) if not ok]


def exit_on_failures(failed: Sequence[Path]) -> None:
    if failed:
        raise SystemExit("These runs failed:\n" + "\n".join(map(str, failed)))
