"""Training each variant of a config on several seeds."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lightning_rl.errors import notices, show_score
from lightning_rl.runs.folder import RunFolder
from lightning_rl.studies import configs
from lightning_rl.studies.folder import StudyFolder
from lightning_rl.studies.launcher import Launcher, Recipe, Resolved, is_complete, log_path
from lightning_rl.studies.results import METRIC, Run, read_sweep, run_path
from lightning_rl.studies.spreadsheet import write_runs
from lightning_rl.studies.statistics import Estimate, interquartile_mean
from lightning_rl.studies.tracking import StudyRun


@dataclass
class Variant:
    """One point of the grid: the values that define it, and all of its options."""

    point: dict[str, Any]
    recipe: Recipe

    @property
    def label(self) -> str:
        return configs.describe(self.point)


@dataclass
class SweepResult:
    """`scores` is each variant's final return; `failures` says what ended each run that did not complete."""

    runs: list[Run] = field(default_factory=list)
    scores: dict[str, Estimate] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)


def sweep(launcher: Launcher, path: Path, variants: Sequence[Variant], seeds: Sequence[int]) -> SweepResult:
    """Train whichever of these runs `path` does not yet hold in full."""
    resolved = launcher.resolve({variant.label: [*variant.recipe, {"seed": 0}] for variant in variants})
    settings = resolved[variants[0].label].config["mlflow"]
    with StudyFolder(path, "sweep") as study:
        _enrol(study, variants, resolved, seeds, settings["experiment"])
        with study.tracked(settings) as parent:
            _describe(parent, study)
            result = SweepResult(failures=_train(launcher, study, variants, seeds, parent))
            parent.failed = bool(result.failures)
            _summarize(result, study, parent)
    undelivered = [run for run in result.runs if run.complete and not run.summary["mlflow_run_id"]]
    if settings["enabled"] and undelivered:
        notices.warning(
            f"MLflow lacks {len(undelivered)} of the runs. Deliver each with, for example: "
            f"lightning-rl sync {undelivered[0].source}"
        )
    return result


def _enrol(
    study: StudyFolder,
    variants: Sequence[Variant],
    resolved: Mapping[str, Resolved],
    seeds: Sequence[int],
    experiment: str,
) -> None:
    """Add the variants and seeds to the manifest, unless they would mix with runs of another config."""
    known = study.manifest.get("variants", {})
    options = {label: configs.essentials(config) for label, (config, _) in resolved.items()}
    if known:
        before, after = next(iter(known.values())), variants[0]
        old = {"grid": list(before["point"]), "mlflow.experiment": study.manifest["experiment"]}
        new = {"grid": list(after.point), "mlflow.experiment": experiment}
        study.refuse_changes(old, new, {})
        for label in known.keys() & options.keys():
            study.refuse_changes(known[label]["options"], options[label], resolved[label].defaults)
        if not known.keys() & options.keys():  # With no point in common, all but the grid must agree.
            old = configs.without(before["options"], tuple(after.point))
            new = configs.without(options[after.label], tuple(after.point))
            study.refuse_changes(old, new, resolved[after.label].defaults)
    for variant in variants:
        fresh = {"point": variant.point, "options": options[variant.label], "seeds": []}
        entry = known.setdefault(variant.label, fresh)
        entry["seeds"] = sorted({*entry["seeds"], *seeds})
    study.save(variants=known, experiment=experiment)


def _describe(parent: StudyRun, study: StudyFolder) -> None:
    entries = study.manifest["variants"].values()
    first, *others = (entry["options"] for entry in entries)
    shared = {k: v for k, v in first.items() if all(other.get(k) == v for other in others)}
    seeds = sorted({seed for entry in entries for seed in entry["seeds"]})
    parent.annotate(shared, {"seeds": seeds})


def _train(
    launcher: Launcher,
    study: StudyFolder,
    variants: Sequence[Variant],
    seeds: Sequence[int],
    parent: StudyRun,
) -> dict[str, str]:
    # Seed by seed, so that a sweep which is cut short has still tried every variant.
    wanted = {
        f"{variant.label} seed={seed}".strip(): (
            [*variant.recipe, {"seed": seed}],
            RunFolder(run_path(study.path, variant.label, seed)),
        )
        for seed in seeds
        for variant in variants
    }
    waiting = deque(name for name, (_, folder) in wanted.items() if not is_complete(folder))
    done = len(wanted) - len(waiting)
    print(f"Sweep in {study.path}: {done} of {len(wanted)} runs are complete.", flush=True)
    failures = {}
    while waiting or launcher.pool.running:
        while waiting and not launcher.pool.full:
            name = waiting.popleft()
            launcher.start(name, name, *wanted[name], parent.child_tags)
        name, outcome = launcher.next_ended()
        folder, done = wanted[name][1], done + 1
        if is_complete(folder):
            summary = folder.read_summary()
            score = summary["metrics"].get(METRIC)
            news = f"{summary['status']} at step {summary['step']:,}"
            news += "" if score is None else f", evaluation return {show_score(score)}"
        else:
            failures[name] = f"{outcome.error or 'It stopped early.'} See {log_path(folder)}"
            news = f"failed. {failures[name]}"
        print(f"{name}: {news} ({done}/{len(wanted)})", flush=True)
    return failures


def _summarize(result: SweepResult, study: StudyFolder, parent: StudyRun) -> None:
    by_variant = read_sweep(study.path)
    for label, runs in by_variant.items():
        result.runs += runs
        if scores := [score for run in runs if (score := run.score(METRIC)) is not None]:
            estimate = result.scores[label] = interquartile_mean([scores])
            parent.log_metrics(estimate.as_metrics(f"sweep/{label}/iqm" if label else "sweep/iqm"))
    write_runs(study.path / "runs.csv", by_variant)
    parent.log_file(study.path / "runs.csv")
