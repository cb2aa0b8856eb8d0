"""Whole-process time to a return of 4,000 on HalfCheetah: our quickest preset against SBX's algorithms."""

import argparse
import json
import sys

from benchmarks import launch, report, solved
from benchmarks.solved import Run
from benchmarks.workloads import RACE, first_seeds
from lightning_rl.runs.folder import read_json
from lightning_rl.studies.statistics import censored_median

PRESET = "zoo/ppo-mujoco"
#: A peer is stopped at this many times our time on the same seed.
PATIENCE = 3
RECORD = report.RECORDED / "race.json"


def race(seeds: list[int]) -> dict[str, list[Run]]:
    runs: dict[str, list[Run]] = {name: [] for name in (PRESET, *RACE)}
    # PPO's steps are cheap, so it is judged about as often in time as the peers are.
    task = RACE["sac"]
    with launch.scratch() as (folder, store):
        for seed in seeds:
            ours = solved.race_ours(PRESET, task.threshold, 20 * task.every, seed, folder, store)
            runs[PRESET].append({"seed": seed, **ours})
            for name, peer in RACE.items():
                arguments = ["sbx", "solved", name, "--threads", peer.threads]
                run = solved.race_peer(arguments, seed, sys.executable, PATIENCE * ours["seconds"])
                runs[name].append({"seed": seed, **run})
            report.progress(str({name: done[-1] for name, done in runs.items()}))
    return runs


def row(name: str, runs: list[Run]) -> dict[str, str]:
    def cell(run: Run) -> str:
        return f"{'not in ' * (run['solved_at_step'] is None)}{run['seconds']:.0f}"

    seconds = censored_median([None if run["solved_at_step"] is None else run["seconds"] for run in runs])
    steps = censored_median([run["solved_at_step"] for run in runs])
    return {
        "Contender": f"SBX's {RACE[name].algorithm}" if name in RACE else f"`{name}`",
        "Median, s": "unsolved" if seconds is None else f"{seconds:.0f}",
        "Each seed, s": "; ".join(map(cell, runs)),
        "Median steps": "" if steps is None else f"{steps:,.0f}",
    }


def table() -> str:
    return report.table([row(name, runs) for name, runs in read_json(RECORD)["runs"].items()])


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    record = {"hardware": report.hardware(), "runs": race(first_seeds(3))}
    RECORD.write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")
    print(table())


if __name__ == "__main__":
    main()
