"""Offline RL against cloning, fine-tuning against starting afresh, and context against another task's."""

import argparse

from benchmarks import curves, launch, report, trials
from benchmarks.trials import Runs
from benchmarks.workloads import FIRST_SEED
from lightning_rl.runs.journal import read_curve

#: What cloning could do if it were told which half of the data is good.
GOOD_POLICY = "[{policy: lightning_rl.envs.controllers:swing_up, noise: 0.3}]"
GOOD_HALF = ("--data.dataset.episodes", 50, "--data.dataset.policies", GOOD_POLICY)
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


def by_context(runs: Runs, prefix: str) -> list[dict[int, float]]:
    """Each seed's returns, by the steps of context."""
    seeds = (run.read_summary()["metrics"].items() for run in runs["MetaAWAC"])
    return [{int(k.removeprefix(prefix)): x for k, x in metrics if k.startswith(prefix)} for metrics in seeds]


def rows(study: str, runs: Runs) -> list[dict[str, str]]:
    cell = report.mean_and_each
    if study == "meta":
        return [
            {
                "Run": f"meta: {kind}, {size} steps",
                "Return": cell([seed[size] for seed in by_context(runs, prefix)], ".1f"),
            }
            for kind, prefix in CONTEXTS.items()
            for size in (0, 8, 64)
        ]
    table = []
    for variant, folders in runs.items():
        scores = [trials.kept(folder.path)["score"] for folder in folders]
        table.append({"Run": f"{study}: {variant}", "Return": cell(scores, ".0f")})
        if study == "finetune":
            first = [read_curve(folder.metrics, "eval/return")[0][1] for folder in folders]
            steps = [folder.read_summary()["solved_at_step"] for folder in folders]
            table[-1] |= {"Return at step 0": cell(first, ".0f"), "Steps to -200": cell(steps, ",.0f")}
    return table


def panel(study: str, runs: Runs) -> curves.Panel:
    from matplotlib.scale import SymmetricalLogScale

    if study != "meta":
        return curves.Panel(curves.read(runs), {"xlabel": "Updates" if study == "mixed" else "Online steps"})
    lines = {
        kind: [curves.Line(sorted(seed.items())) for seed in by_context(runs, prefix)]
        for kind, prefix in CONTEXTS.items()
    }
    scale = SymmetricalLogScale(None, base=2, linthresh=1, linscale=0.5)
    labels = {"xlabel": "Steps of context", "ylabel": "Return on unseen goals"}
    return curves.Panel(lines, labels | {"xscale": scale, "xlim": (-0.1, 70)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", nargs="+", choices=STUDIES, default=list(STUDIES))
    trials.add_seed_arguments(parser)
    trials.add_arguments(parser, launch.WORK / "offline")
    args = parser.parse_args()

    studies: dict[str, Runs] = {study: {} for study in args.studies}
    plan = trials.Plan(args)
    for study, runs in studies.items():
        seeds = trials.seeds(args, first=MIXED_FIRST_SEED if study == "mixed" else FIRST_SEED)
        trial = trials.train_and_read if study == "meta" else trials.train_and_score
        by = "metrics.eval/return" if study == "meta" else "Pendulum-v1"
        for variant, flags in STUDIES[study].items():
            runs[variant] = plan.add(f"{study}/{variant}/seed_", seeds, trial, ["--config", *flags], by)
    trials.exit_on_failures(plan.run())

    table = [row for study, runs in studies.items() for row in rows(study, runs)]
    report.publish("offline", table, table, ["The mean, then each seed."])
    for study, runs in studies.items():
        curves.draw(
            [panel(study, runs)], report.images(trials.published_seeds(args)) / f"offline-{study}.png"
        )


if __name__ == "__main__":
    main()
