"""Whole-process time to a return: one of our presets against other libraries, seed by seed."""

import argparse
import json
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks import launch, report, solved
from benchmarks.solved import Run
from benchmarks.workloads import RACE, SOLVED_EPISODES, SPREAD, SPREAD_GAMES, first_seeds
from lightning_rl.runs.folder import read_json


class Race(NamedTuple):
    #: Each is a preset's name, and any flags.
    ours: list[str]
    threshold: float
    #: Steps between our evaluations, and the episodes in each.
    every: int
    episodes: int
    #: By label: a module of this package, and its arguments.
    peers: dict[str, list[object]]
    #: A peer is stopped at this many times our time on the same seed.
    patience: int


RACES = {
    # PPO's steps are cheap, so this judges it about as often in time as the peers are.
    "cheetah": Race(
        ["zoo/ppo-mujoco"],
        RACE["sac"].threshold,
        20 * RACE["sac"].every,
        SOLVED_EPISODES,
        {
            f"SBX's {x.algorithm}": ["peers", "sbx", "solved", name, "--threads", x.threads]
            for name, x in RACE.items()
        },
        patience=3,
    ),
    "spread": Race(
        ["marl/spread", "marl/spread --agents.central_critic true"],
        SPREAD.threshold,
        SPREAD.every,
        SPREAD_GAMES,
        {"TorchRL's MAPPO": ["mappo_peer"]},
        patience=10,
    ),
}


def record(name: str) -> Path:
    return report.RECORDED / f"race-{name}.json"


def heat(race: Race, seed: int) -> Iterator[tuple[str, Run]]:
    times = []
    for line in race.ours:
        with launch.scratch() as (folder, store):
            run = solved.race_ours(line, race.threshold, race.every, seed, folder, store, race.episodes)
        times.append(run["seconds"])
        yield f"`{line}`", run
    for label, (module, *arguments) in race.peers.items():
        yield (
            label,
            solved.race_peer(arguments, seed, sys.executable, race.patience * min(times), str(module)),
        )


def cell(run: Run) -> str:
    return f"{'over ' * (run['solved_at_step'] is None)}{run['seconds']:.0f}"


def row(label: str, runs: list[Run]) -> dict[str, str]:
    """A run that was stopped would have taken longer, so it bounds the median from below."""
    median = statistics.median(run["seconds"] for run in runs)
    bound = any(run["solved_at_step"] is None and run["seconds"] <= median for run in runs)
    return {
        "Contender": label,
        "Median, s": f"{'over ' * bound}{median:.0f}",
        "Each seed, s": "; ".join(map(cell, runs)),
        "Steps": "; ".join(f"{step:,}" if (step := run["solved_at_step"]) else "–" for run in runs),
    }


def table(name: str) -> str:
    return report.table([row(label, runs) for label, runs in read_json(record(name))["runs"].items()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("race", choices=RACES)
    parser.add_argument("--seeds", type=int, default=3, metavar="N", help="0 prints the recorded table")
    args = parser.parse_args()
    runs: dict[str, list[Run]] = {}
    for seed in first_seeds(args.seeds):
        for label, run in heat(RACES[args.race], seed):
            runs.setdefault(label, []).append({"seed": seed, **run})
            report.progress(f"{label} seed {seed}: {cell(run)} s")
        kept = {"hardware": report.hardware(), "runs": runs}
        record(args.race).write_text(json.dumps(kept, indent=1) + "\n", encoding="utf-8")
    print(table(args.race))


if __name__ == "__main__":
    main()
