"""Each algorithm's defaults against Stable-Baselines3's, on environments that our presets don't cover."""

import argparse
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks import launch, report, trials
from benchmarks.trials import Result
from benchmarks.workloads import DEFAULTS, SCORE_EPISODES, first_seeds

CONTENDERS = ["ours", "sb3"]


def score_ours(name: str, seed: int, run_dir: Path) -> Result:
    case = DEFAULTS[name]
    flags = ["--model", case.algorithm, "--data.env", case.env, "--steps", case.steps]
    return trials.train_and_score(flags, case.env, seed, run_dir)


def score_peer(name: str, python: str, seed: int, run_dir: Path) -> Result:
    _, result = launch.run_peer(python, ["sb3", "defaults", name, "--threads", 1], seed)
    return result


def cell(results: Sequence[Result]) -> str:
    scores = [result["score"] for result in results if result]
    if len(scores) < len(results):
        return f"{len(results) - len(scores)} of {len(results)} missing"
    return report.mean_and_each(scores, ".1f")


def row(name: str, results: Mapping[str, Mapping[int, Result]]) -> dict[str, str]:
    case = DEFAULTS[name]
    cells = {report.LABELS[contender]: cell(list(seeds.values())) for contender, seeds in results.items()}
    return {"Algorithm": case.algorithm, "Environment": case.env, "Steps": f"{case.steps:,}", **cells}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=DEFAULTS, default=list(DEFAULTS))
    parser.add_argument("--seeds", nargs="+", type=int, default=first_seeds(3))
    parser.add_argument("--only", choices=CONTENDERS, help="train one side; the table shows all kept runs")
    parser.add_argument("--peer-python", default=sys.executable)
    trials.add_arguments(parser, launch.WORK / "defaults")
    args = parser.parse_args()

    plan = trials.Plan(args)
    for name in args.cases:
        if args.only != "sb3":
            plan.add(f"ours/{name}/", args.seeds, score_ours, name)
        if args.only != "ours":
            plan.add(f"sb3/{name}/", args.seeds, score_peer, name, args.peer_python)
    failed = plan.run()

    runs = {
        name: {
            side: {seed: trials.kept(plan.folder(f"{side}/{name}/", seed)) for seed in args.seeds}
            for side in CONTENDERS
        }
        for name in args.cases
    }
    note = (
        f"Mean over seeds (each seed) of the final policy's mean return on {SCORE_EPISODES} fresh episodes."
    )
    report.publish("defaults", [row(name, runs[name]) for name in runs], runs, [note])
    trials.exit_on_failures(failed)


if __name__ == "__main__":
    main()
