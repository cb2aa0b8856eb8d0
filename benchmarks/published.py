"""Scores on the field's own benchmarks. Each run's curve is kept in `recorded/`, which reports read."""

import argparse
import json
import shlex
import statistics
import sys
import zlib
from pathlib import Path
from typing import Any

from benchmarks import curves, launch, report, trials
from benchmarks.cases import CASES, Case
from benchmarks.report import RECORDED
from benchmarks.trials import Result
from benchmarks.workloads import CURVES, SCORE_EPISODES, first_seeds
from lightning_rl.config.files import presets, read_yaml
from lightning_rl.runs.folder import RunFolder, read_json
from lightning_rl.runs.journal import read_curve

Record = dict[str, Any]


def run_ours(case: Case, seed: int, folder: Path) -> Result:
    summary = trials.train(shlex.split(case.line), seed, folder)
    return {
        "returns": [trials.evaluate(folder, SCORE_EPISODES, seed)[case.metric]],
        "env_steps": summary["env_steps"],
        "seconds": summary["wall_seconds"],
        "curve": read_curve(RunFolder(folder).metrics, f"eval/{case.metric}"),
    }


def run_peer(case: Case, seed: int, folder: Path) -> Result:
    folder.mkdir(parents=True, exist_ok=True)
    return launch.run_peer(sys.executable, case.line.split(), seed)[1]


def command(case: Case) -> str:
    return f"python {'-m benchmarks.peers' if case.is_peer else 'run.py'} {case.line}"


def place(name: str) -> str:
    """Under `--work`. It changes with the settings, so that older runs are never recorded for newer ones."""
    case, words = CASES[name], CASES[name].line.split()
    settings = CURVES[words[-1]] if case.is_peer else read_yaml(presets()[words[1]])
    return f"{name}-{zlib.crc32(repr((case.line, settings)).encode()):08x}/"


def record(name: str, results: dict[int, Result]) -> None:
    """A seed that failed is kept too, with no score."""

    def brief(result: Result) -> Record:
        curve = [[step, float(f"{value:.4g}")] for step, value in result.get("curve", ())]
        spent = {"steps": result.get("env_steps"), "seconds": round(result.get("seconds", 0))}
        return {"score": result.get("score"), **spent, "curve": curve}

    head = {"command": command(CASES[name]), "hardware": report.hardware()}
    seeds = ",\n".join(f'  "{seed}": {json.dumps(brief(result))}' for seed, result in results.items())
    # A line for each seed keeps the files short, and their changes readable.
    text = f'{json.dumps(head)[:-1]},\n "seeds": {{\n{seeds}\n}}}}\n'
    (RECORDED / f"{name}.json").write_text(text, encoding="utf-8")


def recorded() -> dict[str, Record]:
    return {name: found for name in CASES if (found := read_json(RECORDED / f"{name}.json"))}


def row(case: Case, kept: Record) -> dict[str, str]:
    from lightning_rl.studies.statistics import interquartile_mean, number

    runs = list(kept["seeds"].values())
    scores = [run["score"] for run in runs if run["score"] is not None]
    cells = {"Task": case.task.removesuffix(", long"), "Agent": case.label}
    if len(scores) < len(runs):  # Averaging the survivors would flatter it.
        cells |= {"Steps": "", "Score": f"{len(runs) - len(scores)} of {len(runs)} seeds failed"}
        met = False
    else:
        estimate = interquartile_mean([scores])
        cells |= {"Steps": f"{max(run['steps'] for run in runs):,}", "Score": str(estimate)}
        met = case.target is not None and estimate.value >= case.target[0]
    cells["Each seed"] = "; ".join(map(number, scores))
    cells["Minutes"] = f"{statistics.median(run['seconds'] for run in runs) / 60:.1f}"
    cells["Target"] = (
        f"{case.target[0]:,g} ({case.target[1]}): {'met' if met else '**missed**'}" if case.target else ""
    )
    return cells | {"Command": f"`{kept['command']}`"}


def table() -> str:
    return report.table([row(CASES[name], kept) for name, kept in recorded().items()])


def draw(path: Path) -> None:
    tasks: dict[str, list[tuple[Case, Record]]] = {}
    for name, kept in recorded().items():
        tasks.setdefault(CASES[name].task, []).append((CASES[name], kept))
    panels = []
    for task, cases in tasks.items():
        lines = {
            case.label: [curves.Line(x["curve"]) for x in kept["seeds"].values()] for case, kept in cases
        }
        level = next(((case.target[1], case.target[0]) for case, _ in cases if case.target), None)
        metric = cases[0][0].metric.replace("_", " ")
        axes = {"title": task.removesuffix(", long"), "ylabel": f"Evaluation {metric}"}
        panels.append(curves.Panel(lines, axes, level))
    curves.draw(panels, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"train these first: {', '.join(CASES)}")
    trials.add_arguments(parser, launch.WORK / "published")
    args = parser.parse_args()
    if unknown := set(args.cases) - CASES.keys():
        parser.error(f"There is no case {', '.join(unknown)}. There are {', '.join(CASES)}.")
    failed = []
    for name in args.cases:
        case, plan = CASES[name], trials.Plan(args)
        seeds = first_seeds(case.seeds, case.first_seed)
        folders = plan.add(place(name), seeds, run_peer if case.is_peer else run_ours, case)
        failed += plan.run()
        record(name, {seed: trials.kept(folder.path) for seed, folder in zip(seeds, folders, strict=True)})
    print(table())
    draw(report.IMAGES / "published.png")
    trials.exit_on_failures(failed)


if __name__ == "__main__":
    main()
