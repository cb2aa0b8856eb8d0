"""The presets for several agents, on PettingZoo's own games."""

import argparse
import contextlib
import io
import json
from pathlib import Path

from benchmarks import launch, report, trials
from benchmarks.workloads import EVALUATION_SEED_OFFSET
from lightning_rl import cli
from lightning_rl.runs.folder import RunFolder
from lightning_rl.runs.journal import read_curve

#: By preset: the games that score it, and the metrics that are reported.
TASKS = {
    "spread": (400, ["return"]),
    "speaker": (400, ["return"]),
    "tictactoe": (1000, ["opponent/minimax/losses", "opponent/random/losses"]),
    "connect-four": (1000, ["wins"]),
}


def trial(name: str, seed: int, folder: Path) -> trials.Result:
    summary, (games, metrics) = trials.train(["--config", f"marl/{name}"], seed, folder), TASKS[name]
    scoring = f"--episodes {games} --seed {EVALUATION_SEED_OFFSET + seed} --mlflow.enabled false"
    with contextlib.redirect_stdout(printed := io.StringIO()):
        cli.run(["evaluate", str(folder), *scoring.split(), "--json", "--trust_code"])
    found = {metric: json.loads(printed.getvalue())["metrics"][metric] for metric in metrics}
    if ratings := read_curve(RunFolder(folder).metrics, "eval/rating"):
        found |= {"rating, halfway": ratings[len(ratings) // 2 - 1][1], "rating": ratings[-1][1]}
    return {"returns": [found[metrics[0]]], "metrics": found | {"minutes": summary["wall_seconds"] / 60}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    trials.add_arguments(parser, launch.WORK / "agents")
    trials.add_seed_arguments(parser)
    plan = trials.Plan(args := parser.parse_args())
    runs = {name: plan.add(f"{name}/", trials.seeds(args, 3), trial, name) for name in args.tasks}
    trials.exit_on_failures(plan.run())
    results = {name: [trials.kept(run.path)["metrics"] for run in seeds] for name, seeds in runs.items()}
    rows = [
        {"Preset": f"`marl/{name}`", "Metric": x, "Value": report.mean_and_each([y[x] for y in seeds], ".3g")}
        for name, seeds in results.items()
        for x in seeds[0]
    ]
    report.publish("agents", rows, results, ["The last checkpoint, on new games: the mean, then each seed."])


if __name__ == "__main__":
    main()
