"""PPO on a batched simulator, beside rsl_rl: steps per second, where a round goes, and what both learn."""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks import launch, report
from benchmarks.workloads import first_seeds

COPIES, MANY_COPIES, ROLLOUT_STEPS = 4096, 16_384, 24
TIMED_ROUNDS, LEARNING_ROUNDS, SCORE_EVERY = 10, 60, 5
#: Our flags, or rsl_rl's. Each of ours runs next to a peer's.
CONTENDERS: dict[str, list[object]] = {
    "rsl_rl": [],
    "lightning_rl": [],
    "rsl_rl, compiled": ["--compile"],
    "lightning_rl, 16,384 copies": ["--data.num_envs", MANY_COPIES],
}
Run = dict[str, Any]


def run_peer(seed: int, rounds: int, threads: int, *flags: object) -> Run:
    options = ["--seed", seed, "--rounds", rounds, "--copies", COPIES, "--threads", threads, *flags]
    finished = launch.measure([sys.executable, "-m", "benchmarks.rsl_rl_peer", *options])
    return finished.last_json_line() | {"peak_mib": finished.peak_mib}


def time_one(name: str, seed: int, threads: int, folder: Path, store: str) -> Run:
    if name.startswith("rsl_rl"):
        return run_peer(seed, TIMED_ROUNDS, threads, *CONTENDERS[name])
    copies, rounds = (MANY_COPIES, TIMED_ROUNDS // 2 + 1) if "copies" in name else (COPIES, TIMED_ROUNDS)
    flags = ["--config", "speed/batched", "--steps", rounds * ROLLOUT_STEPS * copies, "--threads", threads]
    finished, summary = launch.run_ours([*flags, *CONTENDERS[name]], seed, folder / f"{name}-{seed}", store)
    return {"steps_per_second": summary["metrics"]["perf/steps_per_second"], "peak_mib": finished.peak_mib}


def speed(repeats: int, threads: int) -> None:
    runs: dict[str, list[Run]] = {name: [] for name in CONTENDERS}
    with launch.scratch() as (folder, store):
        for repeat, seed in enumerate(first_seeds(repeats)):
            for name in reversed(runs) if repeat % 2 else runs:
                runs[name].append(time_one(name, seed, threads, folder, store))
                report.progress(f"{name} seed {seed}: {runs[name][-1]['steps_per_second']:,.0f} steps/s")
    rates = {name: [run["steps_per_second"] for run in each] for name, each in runs.items()}
    rows = [
        {
            "Contender": name,
            "Steps/s": report.spread(rates[name]),
            "× rsl_rl": report.spread(
                [a / b for a, b in zip(rates[name], rates["rsl_rl"], strict=True)], ".2f"
            ),
            "Peak MiB": report.spread([run["peak_mib"] for run in runs[name]]),
        }
        for name in runs
    ]
    shares = ", ".join(f"{name} {share:.1%}" for name, share in round_shares(threads).items())
    notes = [
        f"Median (range) of {repeats} interleaved repeats, {threads} thread(s) each.",
        f"Our round: {shares}.",
    ]
    report.publish("batched", rows, runs, notes)


def train_here(seed: int, rounds: int, threads: int, after_round: Callable[[Any], None]) -> None:
    from lightning.pytorch.callbacks import LambdaCallback

    from lightning_rl.cli.fit import fit
    from lightning_rl.config.layers import read_request

    with launch.scratch() as (folder, store), redirect_stdout(sys.stderr):
        flags = ["--config", "speed/batched", "--steps", rounds * ROLLOUT_STEPS * COPIES, "--seed", seed]
        flags += ["--data.num_envs", COPIES, "--threads", threads]
        flags += ["--run_dir", folder / "run", "--mlflow.tracking_uri", store]
        watch = LambdaCallback(on_train_batch_end=lambda trainer, model, *_: after_round(model))
        fit(read_request(list(map(str, flags))), [watch])


def round_shares(threads: int) -> dict[str, float]:
    """Of the steady rounds. The networks' share is the compiled graphs, so with losses and Adam."""
    from lightning_rl.backend.compilation import Compiled
    from lightning_rl.envs.builtin.servos import Servos

    seconds, marks = {"simulator": 0.0, "networks": 0.0}, list[dict[str, float]]()

    def timed(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            start, result = time.perf_counter(), method(*args)
            seconds[name] += time.perf_counter() - start
            return result

        return call

    with (
        mock.patch.object(Servos, "step", timed("simulator", Servos.step)),
        mock.patch.object(Compiled, "__call__", timed("networks", Compiled.__call__)),
    ):
        train_here(1, TIMED_ROUNDS, threads, lambda _: marks.append(seconds | {"all": time.perf_counter()}))
    spent = {name: marks[-1][name] - marks[3][name] for name in marks[3]}
    shares = {name: spent[name] / spent["all"] for name in seconds}
    return shares | {"all else": 1 - sum(shares.values())}


def our_curve(seed: int, threads: int) -> list[tuple[int, float]]:
    import torch

    from benchmarks.servos import score

    curve: list[tuple[int, float]] = []

    def after_round(model: Any) -> None:
        def act(obs: Any) -> Any:
            return model.policy(dict(obs), {}, torch.zeros(len(obs), dtype=torch.bool))[0][0]

        if model.clock.step % (SCORE_EVERY * ROLLOUT_STEPS * COPIES) == 0:
            curve.append((model.clock.step, score(act, seed)))

    train_here(seed, LEARNING_ROUNDS, threads, after_round)
    return curve


def learning(seeds: list[int], threads: int) -> None:
    runs: dict[str, list[Any]] = {"lightning_rl": [], "rsl_rl": []}
    for seed in seeds:
        runs["lightning_rl"].append(our_curve(seed, threads))
        runs["rsl_rl"].append(run_peer(seed, LEARNING_ROUNDS, threads, "--score-every", SCORE_EVERY)["curve"])
        report.progress(f"seed {seed}: " + "; ".join(f"{name} {each[-1]}" for name, each in runs.items()))
    goal = statistics.fmean(curve[-1][1] for curve in runs["rsl_rl"])
    rows = [
        {
            "Contender": name,
            "Final return": report.mean_and_each([curve[-1][1] for curve in each], ".1f"),
            f"Steps to {goal:.1f}": report.listing(
                (next((step for step, value in curve if value >= goal), None) for curve in each), ","
            ),
        }
        for name, each in runs.items()
    ]
    report.publish("batched_learning", rows, runs, [f"Seeds {', '.join(map(str, seeds))}."])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", nargs="?", choices=("speed", "learning"), default="speed")
    parser.add_argument("--repeats", type=int, default=3, help="or seeds")
    parser.add_argument("--first-seed", type=int, default=first_seeds(1)[0])
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    if args.what == "speed":
        speed(args.repeats, args.threads)
    else:
        learning(first_seeds(args.repeats, args.first_seed), args.threads)


if __name__ == "__main__":
    main()
