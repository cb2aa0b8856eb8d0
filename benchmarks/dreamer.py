"""DreamerV3's presets beside PPO at equal steps: a table, the curves and an open-loop video."""

import argparse
import functools
import shutil
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import report, trials
from benchmarks.workloads import SCORE_EPISODES, first_seeds
from lightning_rl.runs.folder import RunFolder
from lightning_rl.runs.journal import read_curve, read_entries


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
COLORS = {"DreamerV3": "#0072B2", "PPO": "#D55E00"}
#: Each task's and algorithm's run folders.
Folders = dict[str, dict[str, list[Path]]]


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
        "score": (trials.kept(folder) or {})["score"],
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


def draw(folders: Folders, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    figure = Figure(figsize=(4 * len(folders), 3.1), layout="constrained")
    for axes, (name, runs) in zip(
        figure.subplots(1, len(folders), squeeze=False)[0], folders.items(), strict=True
    ):
        for algorithm, seeds in runs.items():
            for index, folder in enumerate(seeds):
                points = zip(*read_curve(RunFolder(folder).metrics, "eval/return"), strict=True)
                axes.plot(*points, color=COLORS[algorithm], alpha=0.75, label=None if index else algorithm)
        axes.axhline(TASKS[name].threshold, color="black", linestyle="--", linewidth=1, label="Goal")
        axes.set(title=name, xlabel="Environment steps", xlim=(0, TASKS[name].steps))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("Evaluation return")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=first_seeds(3))
    parser.add_argument("--images", type=Path, default=report.RESULTS, help="the folder for the pictures")
    trials.add_arguments(parser, report.RESULTS / "dreamer")
    args = parser.parse_args()

    folders: Folders = {name: {algorithm: [] for algorithm in COLORS} for name in args.tasks}
    planned = {}
    for name, runs in folders.items():
        for algorithm, seeds in runs.items():
            for seed in dict.fromkeys(args.seeds):
                seeds.append(folder := args.work / name / algorithm / str(seed))
                arguments = flags(name, algorithm), TASKS[name].env, seed, folder
                planned[folder] = functools.partial(trials.train_and_score, *arguments)
    trials.exit_on_failures(trials.run_missing(planned, args.jobs, args.fresh))

    draw(folders, args.images / "dreamer.png")
    if "catch" in folders:
        videos = RunFolder(folders["catch"]["DreamerV3"][0]).artifacts.glob("report/eval/*.gif")
        shutil.copy(max(videos), args.images / "dreamer_open_loop.gif")
    results = {
        name: {
            kind: [measure(folder, TASKS[name].threshold) for folder in seeds] for kind, seeds in runs.items()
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
