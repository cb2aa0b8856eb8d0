"""Goal relabelling, the online VAE and the set VAE, each against its ablations."""

import argparse
import shutil
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import curves, launch, report, trials
from benchmarks.trials import Runs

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


def rows(study: Study, runs: Runs) -> list[dict[str, str]]:
    table = []
    for variant, folders in runs.items():
        table.append({"Run": f"`{study.variants[variant].removeprefix('--config ')}`"})
        for heading, metric in study.metrics.items():
            values = [folder.read_summary()["metrics"][metric] for folder in folders]
            table[-1][heading] = report.mean_and_each(values, ".2f")
    return table


def panel(name: str, runs: Runs) -> curves.Panel:
    heading, metric = next(iter(STUDIES[name].metrics.items()))
    axes = {"title": name, "xlabel": STUDIES[name].unit, "ylabel": heading}
    return curves.Panel(curves.read(runs, metric), axes)


def draw_sets(runs: Runs, path: Path) -> None:
    """Each latent of the first seed's VAEs, for the steps of some new episodes."""
    import numpy as np
    from matplotlib.figure import Figure

    from lightning_rl import load_policy
    from lightning_rl.envs.builtin.reach import STEPS, Reach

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", nargs="+", choices=STUDIES, default=list(STUDIES))
    trials.add_seed_arguments(parser)
    trials.add_arguments(parser, launch.WORK / "vae")
    args = parser.parse_args()

    studies: dict[str, Runs] = {name: {} for name in args.studies}
    plan = trials.Plan(args)
    for name, runs in studies.items():
        study = STUDIES[name]
        seeds, score = trials.seeds(args, study.seeds), f"metrics.{next(iter(study.metrics.values()))}"
        for place, (variant, options) in enumerate(study.variants.items()):
            runs[variant] = plan.add(
                f"{name}/{place}/seed_", seeds, trials.train_and_read, options.split(), score
            )
    trials.exit_on_failures(plan.run())

    table = [row for name, runs in studies.items() for row in rows(STUDIES[name], runs)]
    report.publish("vae", table, table, ["The mean of the last evaluations, then each seed."])
    images = report.images(set(studies) == set(STUDIES) and trials.published_seeds(args))
    curves.draw([panel(name, runs) for name, runs in studies.items()], images / "vae.png")
    if "reach" in studies:
        shutil.copy(max(studies["reach"]["VAE"][0].artifacts.glob("vae/*.png")), images / "vae-reach.png")
    if "sets" in studies:
        draw_sets(studies["sets"], images / "vae-sets.png")


if __name__ == "__main__":
    main()
