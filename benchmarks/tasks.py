"""Each many-task mechanism against its ablation, by `sweep` and `compare`."""

import argparse
import math
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import launch, report, stats
from benchmarks.workloads import FIRST_SEED
from lightning_rl.runs.folder import RunFolder
from lightning_rl.runs.journal import read_curve

IMAGES = launch.ROOT / "docs" / "images"


class Study(NamedTuple):
    presets: tuple[str, ...]
    #: Last values to tabulate, beside the steps to solved.
    metrics: tuple[str, ...]


STUDIES = {
    "continual": Study(("plain", "ewc", "dm"), ("continual/forgetting", "task/permuted/eval_return")),
    "curriculum": Study(("teacher", "uniform", "hardest"), ("eval/return",)),
    "schedule": Study(("annealed", "nominal"), ("eval/return",)),
}


def sweep(preset: str, args: argparse.Namespace) -> list[RunFolder]:
    folder = args.work / preset
    seeds = ["--seeds", args.seeds, "--first_seed", args.first_seed, "--jobs", args.jobs]
    run("sweep", "--config", preset, "--sweep_dir", folder, "--threads", 1, *seeds)
    return [RunFolder(folder / f"seed_{args.first_seed + index}") for index in range(args.seeds)]


def run(*arguments: object) -> None:
    command = [sys.executable, "run.py", *map(str, arguments), "--mlflow.enabled", "false"]
    subprocess.run(command, cwd=launch.ROOT, stdout=sys.stderr, check=True)


def row(preset: str, folders: list[RunFolder], study: Study) -> dict[str, str]:
    summaries = [folder.read_summary() for folder in folders]
    solved = [summary["solved_at_step"] for summary in summaries]
    middle = stats.censored_median(solved)
    median = f"{middle:,.0f}" if math.isfinite(middle) else "unsolved"
    cells = {
        "Preset": f"`{preset}`",
        "Steps to solved": f"{median} ({report.listing(solved, ',')})",
    }
    for metric in study.metrics:
        values = [summary["metrics"][metric] for summary in summaries]
        cells[f"`{metric}`"] = f"{stats.interquartile_mean(values):.0f} ({report.listing(values, '.0f')})"
    return cells


def draw(runs: dict[str, dict[str, list[RunFolder]]], path: Path) -> None:
    """A panel for each study, and a line for each seed. A dot marks where one was solved."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    figure = Figure(figsize=(4 * len(runs), 3.4), layout="constrained")
    for index, (name, presets) in enumerate(runs.items()):
        axes: Any = figure.add_subplot(1, len(runs), index + 1)
        for color, (preset, folders) in enumerate(presets.items()):
            for folder in folders:
                steps, values = zip(*read_curve(folder.metrics, "eval/return"), strict=True)
                marker = "o" if folder.read_summary()["status"] == "solved" else ""
                label = preset if folder is folders[0] else None
                axes.plot(
                    steps, values, f"C{color}-{marker}", markevery=[-1], alpha=0.7, linewidth=1, label=label
                )
        axes.set(title=name, xlabel="Environment steps", ylabel="Evaluation return")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", nargs="+", choices=STUDIES, default=list(STUDIES))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--first-seed", type=int, default=FIRST_SEED)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument(
        "--work", type=Path, default=launch.WORK / "tasks", help="finished runs here are kept"
    )
    args = parser.parse_args()
    args.work = args.work.resolve()

    runs, rows = {}, []
    for name in args.studies:
        study = STUDIES[name]
        runs[name] = {preset: sweep(f"{name}/{preset}", args) for preset in study.presets}
        groups = [f"{preset}={args.work / name / preset}" for preset in study.presets]
        run("compare", *groups, "--output", args.work / name / "report")
        rows += [row(f"{name}/{preset}", folders, study) for preset, folders in runs[name].items()]
    note = "The median of steps and the interquartile mean of scores, then each seed."
    report.publish("tasks", rows, rows, [note])
    # A partial run must not replace the published figures.
    complete = set(runs) == set(STUDIES) and args.seeds >= 5
    draw(runs, (IMAGES if complete else report.RESULTS) / "tasks.png")
    for preset in ("plain", "ewc") if complete else ():
        shutil.copy(
            runs["continual"][preset][0].artifacts / "continual" / "scores.png",
            IMAGES / f"tasks-{preset}.png",
        )


if __name__ == "__main__":
    main()
