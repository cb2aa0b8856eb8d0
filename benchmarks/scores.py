"""Our presets' final scores against those the RL Zoo publishes, with learning curves."""

import argparse
from collections.abc import Mapping
from pathlib import Path

from benchmarks import curves, launch, report, trials
from benchmarks.trials import Result
from benchmarks.workloads import SCORE_EPISODES, ZOO, first_seeds
from lightning_rl.studies.statistics import interquartile_mean


def row(preset: str, results: Mapping[int, Result]) -> dict[str, str]:
    entry = ZOO[preset]
    cells = {"Preset": f"`{preset}`", "Zoo score (steps)": f"{entry.score:,g} ({entry.steps:,})"}
    finished = [result for result in results.values() if result]
    if len(finished) < len(results):
        # Averaging the survivors would flatter the preset.
        return cells | {"Ours (95% interval)": f"{len(results) - len(finished)} of {len(results)} failed"}
    scores = [result["score"] for result in finished]
    iqm = interquartile_mean([scores])
    return cells | {
        "Ours (95% interval)": f"{iqm.value:,.1f} ({iqm.low:,.1f} to {iqm.high:,.1f})",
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

    plan, folders = trials.Plan(args), {}
    for preset in args.presets:
        entry, flags = ZOO[preset], ["--config", preset]
        seeds = args.seeds or first_seeds(entry.seeds, entry.first_seed)
        folders[preset] = plan.add(f"{preset}/", seeds, trials.train_and_score, flags, entry.env)
    failed = plan.run()

    runs = {preset: {int(x.path.name): trials.kept(x.path) for x in folders[preset]} for preset in folders}
    note = (
        f"Ours: the interquartile mean over seeds of the last checkpoint's mean return on {SCORE_EPISODES} "
        "fresh episodes, with a bootstrap interval over seeds. The Zoo's: single runs."
    )
    report.publish("scores", [row(preset, runs[preset]) for preset in runs], runs, [note])
    complete = set(folders) == set(ZOO) and not args.seeds and not failed
    image = args.curves or report.images(complete) / "curves.png"
    panels = [
        curves.Panel(curves.read({"Ours": seeds}), {"title": preset}, ("RL Zoo", ZOO[preset].score))
        for preset, seeds in folders.items()
    ]
    curves.draw(panels, image)
    report.progress(f"Curves: {image}")
    trials.exit_on_failures(failed)


if __name__ == "__main__":
    main()
