"""Each many-task mechanism against its ablation, by `sweep` and `compare`."""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from benchmarks import curves, launch, report, trials
from lightning_rl.runs.folder import RunFolder
from lightning_rl.studies.statistics import censored_median, interquartile_mean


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
    folder, seeds = args.work / preset, trials.seeds(args)
    flags = ["--seeds", len(seeds), "--first_seed", seeds[0], "--jobs", args.jobs]
    run("sweep", "--config", preset, "--sweep_dir", folder, "--threads", 1, *flags)
    return [RunFolder(folder / f"seed_{seed}") for seed in seeds]


def run(*arguments: object) -> None:
    command = [sys.executable, "run.py", *map(str, arguments), "--mlflow.enabled", "false"]
    subprocess.run(command, cwd=launch.ROOT, stdout=sys.stderr, check=True)


def row(preset: str, folders: list[RunFolder], study: Study) -> dict[str, str]:
    summaries = [folder.read_summary() for folder in folders]
    solved = [summary["solved_at_step"] for summary in summaries]
    median = report.listing([censored_median(solved)], ",.0f")
    cells = {
        "Preset": f"`{preset}`",
        "Steps to solved": f"{median} ({report.listing(solved, ',')})",
    }
    for metric in study.metrics:
        values = [summary["metrics"][metric] for summary in summaries]
        cells[f"`{metric}`"] = f"{interquartile_mean([values]).value:.0f} ({report.listing(values, '.0f')})"
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", nargs="+", choices=STUDIES, default=list(STUDIES))
    trials.add_seed_arguments(parser)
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
    complete = set(runs) == set(STUDIES) and trials.published_seeds(args)
    panels = [curves.Panel(curves.read(presets), {"title": name}) for name, presets in runs.items()]
    curves.draw(panels, report.images(complete) / "tasks.png")
    for preset in ("plain", "ewc") if complete else ():
        shutil.copy(
            runs["continual"][preset][0].artifacts / "continual" / "scores.png",
            report.IMAGES / f"tasks-{preset}.png",
        )


if __name__ == "__main__":
    main()
