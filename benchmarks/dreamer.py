"""DreamerV3's presets beside PPO at equal steps: a table, the curves and an open-loop video."""

import argparse
import shutil
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import curves, report, trials
from benchmarks.workloads import SCORE_EPISODES, first_seeds
from lightning_rl.runs.folder import RunFolder
from lightning_rl.runs.journal import read_entries


class Task(NamedTuple):
    env: str
    steps: int
    threshold: float
    ppo: str


TASKS = {
    "cartpole": Task("CartPole-v1", 12_000, 400, "--config ppo/cartpole"),
    "pendulum": Task("Pendulum-v1", 8_000, -250, "--config ppo/pendulum"),
    "catch": Task(
        "LightningRL/Catch-v0",
        5_000,
        5,
        "--model PPO --data.env LightningRL/Catch-v0 --model.frame_stack 2 --model.lr 1e-3 "
        "--data.rollout_steps 32",
    ),
}
ALGORITHMS = ("DreamerV3", "PPO")


def flags(name: str, algorithm: str) -> list[Any]:
    """The whole budget, with no early stop."""
    given = TASKS[name].ppo.split() if algorithm == "PPO" else ["--config", f"dreamer/{name}"]
    return [*given, "--steps", TASKS[name].steps, "--solved.at", "null", "--eval.every", 1000]


def measure(folder: Path, threshold: float) -> dict[str, Any]:
    """The final score, the first evaluation that reached the threshold, and the last report's errors."""
    entries = (entry for entry, _ in read_entries(RunFolder(folder).metrics))
    passed = next((e for e in entries if e["metrics"].get("eval/return", threshold - 1) >= threshold), {})
    summary = RunFolder(folder).read_summary()
    return {
        "score": trials.kept(folder)["score"],
        "passed_at": passed.get("step"),
        "passed_seconds": passed.get("seconds"),
        "seconds": summary["wall_seconds"],
        **{
            name: summary["metrics"].get(f"report/eval/{name}")
            for name in ("open_loop_error", "repeat_error")
        },
    }


def row(name: str, algorithm: str, runs: list[dict[str, Any]]) -> dict[str, str]:
    def each(key: str, spec: str) -> str:
        return " / ".join("–" if run[key] is None else format(run[key], spec) for run in runs)

    return {
        "Task (goal, steps)": f"{name} ({TASKS[name].threshold:g}, {TASKS[name].steps:,})",
        "Algorithm": algorithm,
        "Goal at step": each("passed_at", ","),
        "Goal after, s": each("passed_seconds", ".0f"),
        "Whole run, s": each("seconds", ".0f"),
        "Final return": each("score", ".4g"),
        "Open-loop error": each("open_loop_error", ".2g"),
        "Repeat error": each("repeat_error", ".3g"),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=first_seeds(3))
    parser.add_argument("--images", type=Path, default=report.RESULTS, help="the folder for the pictures")
    trials.add_arguments(parser, report.RESULTS / "dreamer")
    args = parser.parse_args()

    plan = trials.Plan(args)
    folders: dict[str, trials.Runs] = {name: {} for name in args.tasks}
    for name, runs in folders.items():
        for algorithm in ALGORITHMS:
            trial = trials.train_and_score, flags(name, algorithm), TASKS[name].env
            runs[algorithm] = plan.add(f"{name}/{algorithm}/", args.seeds, *trial)
    trials.exit_on_failures(plan.run())

    panels = [
        curves.Panel(curves.read(runs), {"title": name}, ("Goal", TASKS[name].threshold))
        for name, runs in folders.items()
    ]
    curves.draw(panels, args.images / "dreamer.png")
    if "catch" in folders:
        videos = folders["catch"]["DreamerV3"][0].artifacts.glob("report/eval/*.gif")
        shutil.copy(max(videos), args.images / "dreamer_open_loop.gif")
    results = {
        name: {
            kind: [measure(run.path, TASKS[name].threshold) for run in seeds] for kind, seeds in runs.items()
        }
        for name, runs in folders.items()
    }
    rows = [row(name, kind, seeds) for name, runs in results.items() for kind, seeds in runs.items()]
    note = (
        f"Seeds {' / '.join(map(str, args.seeds))}. The final return is over {SCORE_EPISODES} new episodes."
    )
    report.publish("dreamer", rows, results, [note])


if __name__ == "__main__":
    main()
