"""Our presets' final scores against those the RL Zoo publishes, with learning curves."""

import argparse
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from benchmarks import curves, launch, report, stats, trials
from benchmarks.trials import Result
from benchmarks.workloads import SCORE_EPISODES, ZOO, first_seeds

PUBLISHED_CURVES = launch.ROOT / "docs" / "images" / "curves.png"


def row(preset: str, results: Mapping[int, Result | None]) -> dict[str, str]:
    entry = ZOO[preset]
    cells = {"Preset": f"`{preset}`", "Zoo score (steps)": f"{entry.score:,g} ({entry.steps:,})"}
    finished = [result for result in results.values() if result]
    if len(finished) < len(results):
        # Averaging the survivors would flatter the preset.
        return cells | {"Ours (95% interval)": f"{len(results) - len(finished)} of {len(results)} failed"}
    scores = [result["score"] for result in finished]
    low, high = stats.bootstrap_interval(scores)
    return cells | {
        "Ours (95% interval)": f"{stats.interquartile_mean(scores):,.1f} ({low:,.1f} to {high:,.1f})",
        "Our steps": f"{max(result['env_steps'] for result in finished):,}",
        "Each seed": report.listing(scores),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--presets", nargs="+", choices=ZOO, default=list(ZOO))
    parser.add_argument("--seeds", nargs="+", type=int, help="default: five unseen ones, three for Hopper")
    parser.add_argument("--curves", type=Path, help="default: docs/images/curves.png after a full run")
    trials.add_arguments(parser, launch.WORK / "scores")
    args = parser.parse_args()

    work = args.work.resolve()
    folders = {
        preset: {
            seed: work / preset / str(seed)
            for seed in args.seeds or first_seeds(ZOO[preset].seeds, ZOO[preset].first_seed)
        }
        for preset in args.presets
    }
    planned = {
        folder: partial(trials.train_and_score, ["--config", preset], ZOO[preset].env, seed, folder)
        for preset in folders
        for seed, folder in folders[preset].items()
    }
    failed = trials.run_missing(planned, args.jobs, args.fresh)

    runs = {preset: {seed: trials.kept(path) for seed, path in folders[preset].items()} for preset in folders}
    note = (
        f"Ours: the interquartile mean over seeds of the last checkpoint's mean return on {SCORE_EPISODES} "
        "fresh episodes, with a bootstrap interval over seeds. The Zoo's: single runs."
    )
    report.publish("scores", [row(preset, runs[preset]) for preset in runs], runs, [note])
    # A partial run must not replace the published figure.
    complete = set(folders) == set(ZOO) and not args.seeds and not failed
    image = args.curves or (PUBLISHED_CURVES if complete else report.RESULTS / "curves.png")
    curves.draw({preset: list(seeds.values()) for preset, seeds in folders.items()}, image)
    report.progress(f"Curves: {image}")
    trials.exit_on_failures(failed)


if __name__ == "__main__":
    main()
