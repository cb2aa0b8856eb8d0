"""Steady steps per second, peak memory and start-up time, interleaved with Stable-Baselines3 and SBX."""

import argparse
import sys
from pathlib import Path
from typing import Any

from benchmarks import batched, launch, report, waits
from benchmarks.workloads import SPEED, first_seeds

# Our rows: the flags added to the preset.
VARIANTS = {
    "ours": [],
    "eager": ["--model.compile", "false"],
    "bf16": ["--trainer.precision", "bf16-mixed"],
    "native": ["--data.vectorization", "native"],
    "envpool": ["--data.vectorization", "envpool"],
}
WORKLOADS = [*SPEED, "batched", "commands", "late"]
#: The workloads of the variants that do not run on all.
ONLY = {"eager": ("ppo", "dqn", "sac"), "bf16": ("sac", "atari"), "native": ("ppo",), "envpool": ("ppo",)}
PEERS = ["sb3", "sbx"]
# The headline row runs between the peers, so both of its ratios compare neighbours.
ORDER = ["sb3", "ours", "sbx", "eager", "bf16", "native", "envpool"]
REQUIRES = {"sb3": "stable_baselines3", "sbx": "sbx", "envpool": "envpool"}

Run = dict[str, Any]


def time_ours(name: str, variant: str, seed: int, steps: int, folder: Path, store: str) -> Run:
    flags = ["--config", f"speed/{name}", "--steps", steps, *VARIANTS[variant]]
    finished, summary = launch.run_ours(flags, seed, folder / f"{name}-{variant}-{seed}", store)
    return {
        "steps_per_second": summary["metrics"]["perf/steps_per_second"],
        "env_steps": summary["env_steps"],
        "updates": summary["updates"],
        "startup_seconds": summary["metrics"]["time/startup"],
        "seconds": finished.seconds,
        "peak_mib": finished.peak_mib,
    }


def time_peer(name: str, peer: str, seed: int, steps: int, python: str, threads: int | None) -> Run:
    arguments = [peer, "speed", name, "--steps", steps, "--threads", threads or SPEED[name].threads[peer]]
    finished, result = launch.run_peer(python, arguments, seed)
    startup = result.pop("first_step_at") - finished.started_at
    return result | {"startup_seconds": startup, "seconds": finished.seconds, "peak_mib": finished.peak_mib}


def serves(contender: str, name: str) -> bool:
    return contender in SPEED[name].threads if contender in PEERS else name in ONLY.get(contender, SPEED)


def floor_row(name: str, seconds: dict[str, float]) -> dict[str, str]:
    parts = " + ".join(f"{1e6 * value:,.0f} µs of {what}" for what, value in seconds.items())
    rate = 1 / sum(seconds.values())
    return {"Workload": f"`speed/{name}`", "Contender": f"floor: {parts}", "Steps/s": f"{rate:,.0f}"}


def rows(name: str, runs: dict[str, list[Run]]) -> list[dict[str, str]]:
    """One workload's rows, from each contender's runs in the order of the repeats."""

    def column(contender: str, key: str) -> list[float]:
        return [run[key] for run in runs[contender]]

    result = []
    for contender in (contender for contender in [*VARIANTS, *PEERS] if contender in runs):
        rates = column(contender, "steps_per_second")
        row = {
            "Workload": f"`speed/{name}`",
            "Contender": report.LABELS.get(contender, f"{report.LABELS['ours']}, {contender}"),
            "Steps/s": report.spread(rates),
        }
        for peer in (peer for peer in PEERS if peer in runs):
            # A machine's speed drifts, so only neighbouring runs are comparable.
            ratios = [a / b for a, b in zip(rates, column(peer, "steps_per_second"), strict=True)]
            row[f"× {report.LABELS[peer]}"] = "" if peer == contender else report.spread(ratios, ".2f")
        row["Steps / updates"] = "{env_steps:,} / {updates:,}".format(**runs[contender][0])
        row["Peak MiB"] = report.spread(column(contender, "peak_mib"))
        row["Start-up, s"] = report.spread(column(contender, "startup_seconds"), ".1f")
        result.append(row)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--contenders", nargs="+", choices=ORDER, default=ORDER[:4])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--length", type=int, default=1, help="multiplies every workload's steps")
    parser.add_argument("--peer-python", default=sys.executable)
    parser.add_argument("--peer-threads", type=int, help="default: the faster count on two cores")
    args = parser.parse_args()
    if min(args.repeats, args.length) < 1:
        parser.error("--repeats and --length must be at least 1")

    notes = [f"Median (range) of {args.repeats} interleaved repeats; ratios are taken within each repeat."]
    contenders = []
    for contender in (contender for contender in ORDER if contender in args.contenders):
        python = args.peer_python if contender in PEERS else sys.executable
        if contender in REQUIRES and not launch.is_installed(python, REQUIRES[contender]):
            notes.append(f"Skipped {contender}: it is not installed (`pip install -e '.[bench]'`).")
            report.progress(notes[-1])
        else:
            contenders.append(contender)

    runs: dict[str, dict[str, list[Run]]] = {name: {} for name in args.workloads if name in SPEED}
    with launch.scratch() as (folder, store):
        for name in runs:  # Untimed, so that the compiler's cache is as a user's second run finds it.
            for variant in (x for x in contenders if x in VARIANTS and x != "eager" and serves(x, name)):
                time_ours(name, variant, 0, SPEED[name].steps // 3, folder, store)
        for repeat, seed in enumerate(first_seeds(args.repeats)):
            for name in runs:
                steps = SPEED[name].steps * args.length
                # Alternating the order keeps a steady drift from favouring one side.
                for contender in reversed(contenders) if repeat % 2 else contenders:
                    if not serves(contender, name):
                        continue
                    if contender in PEERS:
                        run = time_peer(name, contender, seed, steps, args.peer_python, args.peer_threads)
                    else:
                        run = time_ours(name, contender, seed, steps, folder, store)
                    runs[name].setdefault(contender, []).append({"seed": seed, **run})
                    report.progress(f"{name} {contender} seed {seed}: {run['steps_per_second']:,.0f} steps/s")
    if runs:
        floors = launch.measure([sys.executable, "-m", "benchmarks.floors", *runs]).last_json_line()
        table = [row for name in runs for row in (*rows(name, runs[name]), floor_row(name, floors[name]))]
        report.publish("speed", table, runs | {"floors": floors}, notes)
    # These have tables of their own.
    if "batched" in args.workloads:
        batched.speed(args.repeats, args.peer_threads or 2)
    if "commands" in args.workloads:
        waits.commands(args.repeats)
    if "late" in args.workloads:
        waits.late_updates()


if __name__ == "__main__":
    main()
