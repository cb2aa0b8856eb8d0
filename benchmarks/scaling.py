"""Steps per second against the number of runners, with a simulator that mostly waits."""

import argparse
import statistics
import time
from pathlib import Path
from typing import Any

import gymnasium as gym

from benchmarks import launch, report
from benchmarks.workloads import first_seeds

WAIT_SECONDS = 0.005
ROLLOUT_STEPS, ROUNDS = 128, 19
MODES = {
    "Synchronous": [],
    "Asynchronous": ["--runners.max_lag", 1],
    "Asynchronous, on Ray": ["--runners.max_lag", 1, "--runners.engine", "ray"],
}


class Slow(gym.Wrapper):
    def step(self, action: Any) -> Any:
        time.sleep(WAIT_SECONDS)
        return super().step(action)


def steady_rate(mode: str, runners: int, seed: int, folder: Path, store: str) -> float:
    """`speed/ppo`'s learner, uncompiled, with one environment in each runner."""
    flags = ["--config", "speed/ppo", "--model.compile", "false"]
    flags += ["--data.wrappers", "[benchmarks.scaling.Slow]"]
    flags += ["--data.num_envs", str(runners), "--data.rollout_steps", str(ROLLOUT_STEPS)]
    flags += ["--steps", str(runners * ROLLOUT_STEPS * ROUNDS), "--runners.count", str(runners)]
    _, summary = launch.run_ours([*flags, *MODES[mode]], seed, folder / f"{mode}-{runners}-{seed}", store)
    return summary["metrics"]["perf/steps_per_second"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runners", nargs="+", type=int, default=[1, 2, 4, 8])
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument("--repeats", type=int, default=1)
    args = parser.parse_args()

    rates: dict[int, dict[str, list[float]]] = {n: {mode: [] for mode in args.modes} for n in args.runners}
    with launch.scratch() as (folder, store):
        for seed in first_seeds(args.repeats):
            for count, modes in rates.items():
                for mode, found in modes.items():
                    found.append(steady_rate(mode, count, seed, folder, store))
                    report.progress(f"{mode}, {count} runners: {found[-1]:,.0f} steps/s")
    rows = []
    for count, modes in rates.items():
        ideal = count / WAIT_SECONDS
        cells = {mode: f"{report.spread(x)}, {statistics.median(x) / ideal:.0%}" for mode, x in modes.items()}
        rows.append({"Runners": str(count), "Ideal": f"{ideal:,.0f}"} | cells)
    report.publish("scaling", rows, rates, ["Steady steps per second, and their share of the ideal."])


if __name__ == "__main__":
    main()
