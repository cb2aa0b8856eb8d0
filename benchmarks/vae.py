"""Goal relabelling, the online VAE and the set VAE, each against its ablations."""

import argparse
import functools
import statistics
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import launch, report, trials
from benchmarks.workloads import FIRST_SEED
from lightning_rl.runs.folder import RunFolder
from lightning_rl.runs.journal import read_curve

IMAGES = launch.ROOT / "docs" / "images"
#: What served a random encoder best on tuning seeds: many linear features, and no goals from the prior.
WIDE = "--vae.latents 128 --vae.hidden [] --goals.prior 0 --model.gamma 0.9"


class Study(NamedTuple):
    #: Each variant's options.
    variants: dict[str, str]
    #: The last values to tabulate, by their headings. The first is plotted.
    metrics: dict[str, str]
    seeds: int = 5
    unit: str = "Environment steps"


STUDIES = {
    "bits": Study(
        {"relabelled": "--config goals/bits", "not relabelled": "--config goals/bits --goals.relabel null"},
        {"Success": "eval/log/success_mean"},
    ),
    "reach": Study(
        {
            "VAE": "--config vae/reach",
            "random": "--config vae/reach-random",
            "random, tuned": f"--config vae/reach-random {WIDE}",
        },
        {"Final distance": "eval/log/final_distance_mean"},
        seeds=3,
    ),
    "sets": Study(
        {
            "set VAE": "--config vae/sets",
            "plain": "--config vae/plain",
            "plain, same β": "--config vae/sets --model.set_weight 0",
        },
        {
            "Tightness": "holdout/set_tightness",
            "Spread": "holdout/set_spread",
            "Squared error": "holdout/squared_error",
        },
        unit="Updates",
    ),
}
Runs = dict[str, list[RunFolder]]


def train(options: str, seed: int, folder: Path, metric: str) -> trials.Result:
    """A trial whose score is a metric's last value."""
    return {"returns": [trials.train(options.split(), seed, folder)["metrics"][metric]]}


def rows(study: Study, runs: Runs) -> list[dict[str, str]]:
    table = []
    for variant, folders in runs.items():
        table.append({"Run": f"`{study.variants[variant].removeprefix('--config ')}`"})
        for heading, metric in study.metrics.items():
            values = [folder.read_summary()["metrics"][metric] for folder in folders]
            table[-1][heading] = f"{statistics.fmean(values):.2f} ({report.listing(values, '.2f')})"
    return table


def draw_curves(studies: dict[str, Runs], path: Path) -> None:
    """A panel for each study, and a line for each seed."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4 * len(studies), 3.2), layout="constrained")
    for axes, (name, runs) in zip(
        figure.subplots(1, len(studies), squeeze=False)[0], studies.items(), strict=True
    ):
        heading, metric = next(iter(STUDIES[name].metrics.items()))
        for color, (variant, folders) in enumerate(runs.items()):
            for folder in folders:
                label = variant if folder is folders[0] else None
                curve = zip(*read_curve(folder.metrics, metric), strict=True)
                axes.plot(*curve, f"C{color}", alpha=0.7, linewidth=1, label=label)
        axes.set(title=name, xlabel=STUDIES[name].unit, ylabel=heading)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
    figure.savefig(path, dpi=90)


def draw_sets(runs: Runs, path: Path) -> None:
    """Each latent of the first seed's VAEs, for the steps of some new episodes."""
    import numpy as np
    from matplotlib.figure import Figure

    from lightning_rl import load_policy
    from lightning_rl.envs.reach import STEPS, Reach

    env, rng = Reach("scene", speed=1), np.random.default_rng(0)
    episodes = [
        [env.reset(seed=seed)[0], *(env.step(rng.uniform(-1, 1, 2))[0] for _ in range(STEPS))]
        for seed in range(4)
    ]
    figure = Figure(figsize=(8, 2.8), layout="constrained")
    panels: Any = figure.subplots(1, 2, sharey=True)
    for axes, variant in zip(panels, ("plain", "set VAE"), strict=True):
        policy = load_policy(runs[variant][0].path)
        for place, pictures in enumerate(episodes):
            z = policy.latents(np.array(pictures))["observation"]
            across = np.broadcast_to(np.arange(z.shape[1]) + 0.16 * (place - 1.5), z.shape)
            axes.plot(across.ravel(), z.ravel(), ".", markersize=3, alpha=0.6)
        axes.set(title=variant, xlabel="Latent")
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("Posterior mean")
    figure.savefig(path, dpi=90)


def copy_gallery(folder: RunFolder, path: Path) -> None:
    path.write_bytes(max((folder.artifacts / "vae").glob("*.png")).read_bytes())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", nargs="+", choices=STUDIES, default=list(STUDIES))
    parser.add_argument("--seeds", type=int, help="default: 5, and 3 for reach")
    parser.add_argument("--first-seed", type=int, default=FIRST_SEED)
    trials.add_arguments(parser, launch.WORK / "vae")
    args = parser.parse_args()

    studies: dict[str, Runs] = {name: {} for name in args.studies}
    jobs = {}
    for name, runs in studies.items():
        study = STUDIES[name]
        metric = next(iter(study.metrics.values()))
        for place, (variant, options) in enumerate(study.variants.items()):
            for seed in range(args.first_seed, args.first_seed + (args.seeds or study.seeds)):
                folder = args.work.resolve() / name / str(place) / f"seed_{seed}"
                jobs[folder] = functools.partial(train, options, seed, folder, metric)
                runs.setdefault(variant, []).append(RunFolder(folder))
    trials.exit_on_failures(trials.run_missing(jobs, args.jobs, args.fresh))

    table = [row for name, runs in studies.items() for row in rows(STUDIES[name], runs)]
    report.publish("vae", table, table, ["The mean of the last evaluations, then each seed."])
    # A partial run must not replace the published figures.
    complete = set(studies) == set(STUDIES) and (args.seeds, args.first_seed) == (None, FIRST_SEED)
    images = IMAGES if complete else report.RESULTS
    draw_curves(studies, images / "vae.png")
    if "reach" in studies:
        copy_gallery(studies["reach"]["VAE"][0], images / "vae-reach.png")
    if "sets" in studies:
        draw_sets(studies["sets"], images / "vae-sets.png")


if __name__ == "__main__":
    main()
