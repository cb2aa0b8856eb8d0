"""Each bonus against none: coverage of a maze with no reward, and steps to solve sparse tasks."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import launch, report, trials
from benchmarks.trials import Runs
from lightning_rl.runs.folder import RunFolder

#: Each study's presets, with any flags.
STUDIES = {
    "coverage": [
        "explore/random",
        "explore/random --model.repeat 4",
        *(f"explore/{name}" for name in ("none", "icm", "rnd", "episodic", "landmarks")),
    ],
    "sparse": ["explore/sparse", "explore/sparse --explore.bonus null"],
    "replay": [
        "explore/sac",
        "explore/sac --explore.bonus null --explore.scale null",
        "explore/dqn",
        "explore/dqn --explore.bonus null --explore.scale null --explore.lr null --explore.hidden null",
    ],
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    trials.add_seed_arguments(parser)
    trials.add_arguments(parser, launch.WORK / "explore")


def run_all(variants: list[str], args: argparse.Namespace) -> Runs:
    plan, runs = trials.Plan(args), {}
    for options in variants:
        place, flags = f"{options.removeprefix('explore/')}/seed_", ["--config", *options.split()]
        runs[options] = plan.add(place, trials.seeds(args), trials.train_and_read, flags, "env_steps")
    trials.exit_on_failures(plan.run())
    return runs


def coverage(folder: RunFolder) -> float:
    return 100 * folder.read_summary()["metrics"]["explore/coverage"]


def row(study: str, options: str, folders: list[RunFolder]) -> dict[str, str]:
    if study == "coverage":
        cell = {"Coverage, %": report.mean_and_each(list(map(coverage, folders)), ".0f")}
    else:
        cell = {"Steps to solved": report.listing((f.read_summary()["solved_at_step"] for f in folders), ",")}
    return {"Run": f"`{options}`"} | cell


def draw(runs: Runs, path: Path) -> None:
    """The heat map of each preset's median seed, on one scale."""
    from matplotlib.figure import Figure

    from lightning_rl.envs.builtin.rooms import Rooms
    from lightning_rl.envs.positions import floor_plan
    from lightning_rl.features.exploration.maps import Chart
    from lightning_rl.runs.checkpoint_io import read_checkpoint

    chart = Chart(np.ones(2), np.full(2, -0.5), floor_plan(Rooms()), downward=True)
    figure = Figure(figsize=(9, 5.9), layout="constrained")
    panels: Any = figure.subplots(2, 3)
    for axes, preset in zip(panels.flat, (name for name in runs if " " not in name), strict=True):
        folder = sorted(runs[preset], key=coverage)[len(runs[preset]) // 2]
        image = chart.heat_map(axes, read_checkpoint(folder.last)["callbacks"]["Coverage"]["visits"], 20_000)
        axes.set(title=f"{preset.removeprefix('explore/')}: {coverage(folder):.0f}%", xticks=[], yticks=[])
    figure.colorbar(image, ax=panels, label="Steps", shrink=0.7)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", nargs="+", choices=STUDIES, default=list(STUDIES))
    add_arguments(parser)
    args = parser.parse_args()

    studies = {study: run_all(STUDIES[study], args) for study in args.studies}
    rows = [row(study, *variant) for study, runs in studies.items() for variant in runs.items()]
    report.publish("exploration", rows, rows, ["The mean, then each seed."])
    if "coverage" in studies:
        draw(studies["coverage"], report.images(trials.published_seeds(args)) / "explore-maps.png")


if __name__ == "__main__":
    main()
