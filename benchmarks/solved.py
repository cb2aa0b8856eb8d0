"""Whole-process time to solved, interleaved with Stable-Baselines3 on the RL Zoo's settings."""

import argparse
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks import launch, report
from benchmarks.workloads import SOLVED, SOLVED_EPISODES, first_seeds
from lightning_rl.studies.statistics import censored_median

CONTENDERS = ["ours", "sb3"]

Run = dict[str, Any]


def race_ours(
    line: str,
    threshold: float,
    every: int,
    seed: int,
    folder: Path,
    store: str,
    episodes: int = SOLVED_EPISODES,
) -> Run:
    """`line` is a preset's name, and any flags."""
    flags = ["--config", *line.split(), "--solved.at", threshold, "--solved.by", "evaluation"]
    flags += ["--eval.episodes", episodes, "--eval.every", every, "--eval.video", "never"]
    finished, summary = launch.run_ours(flags, seed, folder / line / str(seed), store)
    step = summary["solved_at_step"] if summary["status"] == "solved" else None
    return {"solved_at_step": step, "env_steps": summary["env_steps"], "seconds": finished.seconds}


def race_peer(
    arguments: Sequence[object], seed: int, python: str, limit: float | None, module: str = "peers"
) -> Run:
    try:
        finished, result = launch.run_peer(python, arguments, seed, limit, module)
    except subprocess.TimeoutExpired:
        return {"solved_at_step": None, "seconds": limit}
    return result | {"seconds": finished.seconds}


def rows(preset: str, runs: dict[str, list[Run]]) -> list[dict[str, str]]:
    seconds = {
        contender: [None if run["solved_at_step"] is None else run["seconds"] for run in seeds]
        for contender, seeds in runs.items()
    }
    medians = {contender: censored_median(times) for contender, times in seconds.items()}
    ours, peer = medians.get("ours"), medians.get("sb3")
    result = []
    for contender, median in medians.items():
        steps = censored_median([run["solved_at_step"] for run in runs[contender]])
        result.append(
            {
                "Task": f"`{preset}` ({SOLVED[preset].threshold:g})",
                "Contender": report.LABELS[contender],
                "Median, s": report.listing([median]),
                "Speed-up": f"{peer / ours:.2f}×" if ours and peer and contender == "ours" else "",
                "Median steps": "" if steps is None else f"{steps:,.0f}",
                "Each seed, s": report.listing(seconds[contender]),
            }
        )
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=SOLVED, default=list(SOLVED))
    parser.add_argument("--seeds", nargs="+", type=int, help="default: five from 101, three for LunarLander")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--peer-python", default=sys.executable)
    parser.add_argument("--peer-threads", type=int, help="default: the faster count on two cores")
    parser.add_argument("--peer-limit", type=float, help="seconds after which the peer counts as unsolved")
    args = parser.parse_args()

    contenders = [contender for contender in CONTENDERS if contender in args.contenders]
    runs: dict[str, dict[str, list[Run]]] = {task: {name: [] for name in contenders} for task in args.tasks}
    with launch.scratch() as (folder, store):
        for preset in runs:
            task = SOLVED[preset]
            arguments = ["sb3", "solved", preset, "--threads", args.peer_threads or task.threads]
            # A repeated seed would resume its own solved run.
            for index, seed in enumerate(dict.fromkeys(args.seeds or first_seeds(task.seeds))):
                # Alternating the order keeps a steady drift from favouring one side.
                for contender in reversed(contenders) if index % 2 else contenders:
                    if contender == "ours":
                        run = race_ours(preset, task.threshold, task.every, seed, folder, store)
                    else:
                        run = race_peer(arguments, seed, args.peer_python, args.peer_limit)
                    runs[preset][contender].append({"seed": seed, **run})
                    report.progress(f"{preset} {contender} seed {seed}: {run}")
    note = (
        f"From process start to exit, judged by {SOLVED_EPISODES} deterministic episodes. "
        "An unsolved seed counts as the slowest."
    )
    report.publish("solved", [row for preset in runs for row in rows(preset, runs[preset])], runs, [note])


if __name__ == "__main__":
    main()
