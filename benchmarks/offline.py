"""Offline RL against cloning, fine-tuning against starting afresh, and context against another task's."""

import argparse
import functools
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks import launch, report, trials
from benchmarks.workloads import FIRST_SEED
from lightning_rl.runs.folder import RunFolder
from lightning_rl.runs.journal import read_curve

IMAGES = launch.ROOT / "docs" / "images"
#: What cloning could do if it were told which half of the data is good.
GOOD_HALF = (
    "--data.dataset.episodes",
    50,
    "--data.dataset.policies",
    "[{policy: lightning_rl.envs.controllers:swing_up, noise: 0.3}]",
)
#: Each study's variants: a preset, and any further flags.
STUDIES: dict[str, dict[str, tuple[object, ...]]] = {
    "mixed": {
        "BC": ("offline/bc",),
        "AWAC": ("offline/awac",),
        "IQL": ("offline/iql",),
        "BC on the good half": ("offline/bc", *GOOD_HALF),
    },
    "finetune": {"pretrained": ("offline/finetune",), "from scratch": ("offline/scratch",)},
    "meta": {"MetaAWAC": ("meta/point",)},
}
#: IQL's preset was changed after seeds from 101 and from 201 had been seen.
MIXED_FIRST_SEED = 301
CONTEXTS = {"own context": "meta/return/", "another task's": "meta/shuffled_return/"}
Runs = dict[str, list[RunFolder]]


def train(study: str, flags: tuple[object, ...], seed: int, folder: Path) -> trials.Result:
    if study == "meta":
        return {"returns": [trials.train(["--config", *flags], seed, folder)["metrics"]["eval/return"]]}
    return trials.train_and_score(["--config", *flags], "Pendulum-v1", seed, folder)


def by_context(folder: RunFolder, prefix: str) -> dict[int, float]:
    metrics = folder.read_summary()["metrics"].items()
    return dict(sorted((int(name.removeprefix(prefix)), x) for name, x in metrics if name.startswith(prefix)))


def cell(values: list[Any], spec: str) -> str:
    middle = "unsolved" if None in values else format(statistics.fmean(values), spec)
    return f"{middle} ({report.listing(values, spec)})"


def rows(study: str, runs: Runs) -> list[dict[str, str]]:
    if study == "meta":
        curves = {
            kind: [by_context(run, prefix) for run in runs["MetaAWAC"]] for kind, prefix in CONTEXTS.items()
        }
        return [
            {"Run": f"meta: {kind}, {size} steps", "Return": cell([curve[size] for curve in seeds], ".1f")}
            for kind, seeds in curves.items()
            for size in (0, 8, 64)
        ]
    table = []
    for variant, folders in runs.items():
        scores = [(trials.kept(folder.path) or {})["score"] for folder in folders]
        table.append({"Run": f"{study}: {variant}", "Return": cell(scores, ".0f")})
        if study == "finetune":
            first = [read_curve(folder.metrics, "eval/return")[0][1] for folder in folders]
            steps = [folder.read_summary()["solved_at_step"] for folder in folders]
            table[-1] |= {"Return at step 0": cell(first, ".0f"), "Steps to -200": cell(steps, ",.0f")}
    return table


def draw(study: str, runs: Runs, path: Path) -> None:
    """A line for each seed."""
    from matplotlib.figure import Figure

    axes: Any = Figure(figsize=(6, 3.2), layout="constrained").subplots()
    lines: dict[str, list[dict[int, float]]]
    if study == "meta":
        lines = {
            kind: [by_context(run, prefix) for run in runs["MetaAWAC"]] for kind, prefix in CONTEXTS.items()
        }
        axes.set_xscale("symlog", base=2, linthresh=1, linscale=0.5)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.set(xlabel="Steps of context", ylabel="Return on unseen goals", xlim=(-0.1, 70))
    else:
        lines = {
            name: [dict(read_curve(x.metrics, "eval/return")) for x in seeds] for name, seeds in runs.items()
        }
        axes.set(xlabel="Updates" if study == "mixed" else "Online steps", ylabel="Evaluation return")
    for color, (label, curves) in enumerate(lines.items()):
        drawn = [
            axes.plot(list(curve), list(curve.values()), f"C{color}", alpha=0.7, lw=1) for curve in curves
        ]
        drawn[0][0].set_label(label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.figure.legend(loc="outside upper center", ncols=len(lines), frameon=False)
    axes.figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", nargs="+", choices=STUDIES, default=list(STUDIES))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--first-seed", type=int, help="default: as in the docs")
    trials.add_arguments(parser, launch.WORK / "offline")
    args = parser.parse_args()

    studies: dict[str, Runs] = {study: {} for study in args.studies}
    jobs: dict[Path, Callable[[], trials.Result]] = {}
    for study, runs in studies.items():
        first = args.first_seed or (MIXED_FIRST_SEED if study == "mixed" else FIRST_SEED)
        seeds = range(first, first + args.seeds)
        for variant, flags in STUDIES[study].items():
            folders = {
                seed: args.work.resolve() / study / variant.replace(" ", "_") / f"seed_{seed}"
                for seed in seeds
            }
            jobs |= {
                path: functools.partial(train, study, flags, seed, path) for seed, path in folders.items()
            }
            runs[variant] = list(map(RunFolder, folders.values()))
    trials.exit_on_failures(trials.run_missing(jobs, args.jobs, args.fresh))

    table = [row for study, runs in studies.items() for row in rows(study, runs)]
    report.publish("offline", table, table, ["The mean, then each seed."])
    published = args.first_seed is None and args.seeds == 5  # Other runs must not replace the docs' figures.
    for study, runs in studies.items():
        draw(study, runs, (IMAGES if published else report.RESULTS) / f"offline-{study}.png")


if __name__ == "__main__":
    main()
