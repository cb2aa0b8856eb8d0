"""Train-and-score runs. Scores do not depend on machine load, so runs go side by side and are kept."""

import argparse
import io
import json
import multiprocessing
import os
import shutil
import statistics
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import launch, report
from benchmarks.workloads import EVALUATION_SEED_OFFSET, FIRST_SEED, SCORE_EPISODES
from lightning_rl.config.files import flatten
from lightning_rl.errors import LightningRLError
from lightning_rl.runs.folder import RunFolder, read_json, write_json

Result = dict[str, Any]
#: Each variant's runs, in the order of their seeds.
Runs = dict[str, list[RunFolder]]


def add_arguments(parser: argparse.ArgumentParser, work: Path) -> None:
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="runs at once, one thread each")
    parser.add_argument("--work", type=Path, default=work, help="finished runs here are not repeated")
    parser.add_argument("--fresh", action="store_true", help="discard the selected runs first")


def add_seed_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seeds", type=int, metavar="N", help="default: as in the docs")
    parser.add_argument("--first-seed", type=int, metavar="N", help="default: as in the docs")


def seeds(args: argparse.Namespace, count: int = 5, first: int = FIRST_SEED) -> range:
    """Those asked for, else the published ones."""
    first = first if args.first_seed is None else args.first_seed
    return range(first, first + (args.seeds or count))


def published_seeds(args: argparse.Namespace) -> bool:
    return args.seeds is None and args.first_seed is None


def train(flags: Sequence[object], seed: int, run_dir: Path) -> Result:
    """The run's summary. In this process, since starting one takes as long as the shorter runs do."""
    from lightning_rl.cli.fit import fit
    from lightning_rl.config.layers import read_request

    quiet = ["--mlflow.enabled", "false", "--trainer.enable_progress_bar", "false", "--eval.video", "never"]
    args = [*flags, *quiet, "--threads", 1, "--seed", seed, "--run_dir", run_dir]
    with redirect_stdout(io.StringIO()):
        return fit(read_request(list(map(str, args))))


def evaluate(run_dir: Path, episodes: int, seed: int) -> dict[str, float]:
    """The last checkpoint's metrics, in the run's own environment, on episodes that no evaluation saw."""
    from lightning_rl import cli

    scoring = f"--episodes {episodes} --seed {EVALUATION_SEED_OFFSET + seed} --mlflow.enabled false"
    with redirect_stdout(printed := io.StringIO()):
        cli.run(["evaluate", str(run_dir), *scoring.split(), "--json", "--trust_code"])
    return json.loads(printed.getvalue())["metrics"]


def train_and_read(flags: Sequence[object], name: str, seed: int, run_dir: Path) -> Result:
    """A trial whose score is an entry of the summary, such as `metrics.eval/return`."""
    return {"returns": [flatten(train(flags, seed, run_dir))[name]]}


def train_and_score(flags: Sequence[object], env: str, seed: int, run_dir: Path) -> Result:
    import lightning_rl

    summary = train(flags, seed, run_dir)
    # Never the best checkpoint: picking it would flatter us against the peers' final policies.
    policy = lightning_rl.load_policy(run_dir, "last")
    played = lightning_rl.evaluate_policy(policy, env, SCORE_EPISODES, EVALUATION_SEED_OFFSET + seed)
    return {"returns": [episode.total_reward for episode in played], "env_steps": summary["env_steps"]}


def kept(folder: Path) -> Result:
    """The trial's result; empty unless it has succeeded."""
    return read_json(folder / "score.json")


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


class Plan:
    """Trials, each in its own folder under `--work`."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.trials: dict[Path, Callable[[], Result]] = {}

    def folder(self, place: str, seed: int) -> Path:
        return self.args.work.resolve() / f"{place}{seed}".replace(" ", "_")

    def add(
        self, place: str, seeds: Iterable[int], trial: Callable[..., Result], *args: Any
    ) -> list[RunFolder]:
        """Plan `trial(*args, seed, folder)` for each seed. The folder's path is `place`, then the seed."""
        folders = {seed: self.folder(place, seed) for seed in seeds}
        self.trials |= {folder: partial(trial, *args, seed, folder) for seed, folder in folders.items()}
        return list(map(RunFolder, folders.values()))

    def run(self) -> list[Path]:
        """Run each trial whose folder holds no score; returns the folders of those that failed."""
        for folder in self.trials:
            if self.args.fresh and folder.exists():
                shutil.rmtree(folder)
        missing = {folder: trial for folder, trial in self.trials.items() if not kept(folder)}
        os.environ["OMP_NUM_THREADS"] = "1"
        with ProcessPoolExecutor(self.args.jobs, multiprocessing.get_context("spawn")) as pool:
            outcomes = pool.map(_succeeds, missing, missing.values())
            return [folder for folder, ok in zip(missing, outcomes, strict=True) if not ok]


def exit_on_failures(failed: Sequence[Path]) -> None:
    if failed:
        raise SystemExit("These runs failed:\n" + "\n".join(map(str, failed)))
