"""Whole-process time to a return of 4,000 on HalfCheetah: our quickest preset against SBX's algorithms."""

import argparse
import json
import statistics
import sys
from collections.abc import Iterator

from benchmarks import launch, report, solved
from benchmarks.solved import Run
from benchmarks.workloads import RACE, first_seeds
from lightning_rl.runs.folder import read_json

PRESET = "zoo/ppo-mujoco"
#: A peer is stopped at this many times our time on the same seed.
PATIENCE = 3
RECORD = report.RECORDED / "race.json"


def race(seed: int) -> Iterator[tuple[str, Run]]:
    task = RACE["sac"]
    with launch.scratch() as (folder, store):
        # PPO's steps are cheap, so this judges it about as often in time as the peers are.
        ours = solved.race_ours(PRESET, task.threshold, 20 * task.every, seed, folder, store)
    yield PRESET, ours
    for name, peer in RACE.items():
        arguments = ["sbx", "solved", name, "--threads", peer.threads]
        yield name, solved.race_peer(arguments, seed, sys.executable, PATIENCE * ours["seconds"])


def cell(run: Run) -> str:
    return f"{'over ' * (run['solved_at_step'] is None)}{run['seconds']:.0f}"


def row(name: str, runs: list[Run]) -> dict[str, str]:
    """A run that was stopped would have taken longer, so it bounds the median from below."""
    median = statistics.median(run["seconds"] for run in runs)
    bound = any(run["solved_at_step"] is None and run["seconds"] <= median for run in runs)
    return {
        "Contender": f"SBX's {RACE[name].algorithm}" if name in RACE else f"`{name}`",
        "Median, s": f"{'over ' * bound}{median:.0f}",
        "Each seed, s": "; ".join(map(cell, runs)),
    }


def table() -> str:
    return report.table([row(name, runs) for name, runs in read_json(RECORD)["runs"].items()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3, metavar="N", help="0 prints the recorded table")
    runs: dict[str, list[Run]] = {}
    for seed in first_seeds(parser.parse_args().seeds):
        for name, run in race(seed):
            runs.setdefault(name, []).append({"seed": seed, **run})
            report.progress(f"{name} seed {seed}: {cell(run)} s")
        record = {"hardware": report.hardware(), "runs": runs}
        RECORD.write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")
    print(table())


if __name__ == "__main__":
    main()
