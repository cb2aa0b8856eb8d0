"""Everything that a comparison finds, ready to be shown."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from lightning_rl.errors import ConfigError, suggest
from lightning_rl.studies import configs, statistics
from lightning_rl.studies.groups import Groups, method
from lightning_rl.studies.results import LOSSES, Run
from lightning_rl.studies.statistics import Array, Estimate

CURVE_POINTS = 100
#: Below this many runs a bootstrap interval is clearly too narrow.
FEW_RUNS = 5

#: The scores that count as 0 and 1, by task or by environment.
Bounds = Mapping[str, Sequence[float]]
#: Final scores, by task and then by group.
Scores = dict[str, dict[str, list[float]]]
ENV_STEPS = "environment steps"


@dataclass
class Curve:
    steps: Array
    value: Array
    low: Array
    high: Array


@dataclass
class Row:
    """One group on one task, or on all of them. `solved` is None where no run had a goal."""

    label: str
    scores: list[float]
    iqm: Estimate
    curve: Curve | None = None
    solved: int | None = None
    steps_to_solved: float | None = None
    seconds_to_solved: float | None = None


@dataclass
class Section:
    """Rows, best first."""

    title: str
    measure: str
    rows: list[Row]
    #: What its curves count.
    unit: str = ENV_STEPS


@dataclass
class Improvement:
    better: str
    worse: str
    probability: Estimate
    #: Of the group that has fewer, on the tasks that both ran.
    runs: int

    @property
    def clear(self) -> bool | None:
        """Whether the whole interval is above a half; None if there are too few runs to trust it."""
        return self.probability.low > 0.5 if self.runs >= FEW_RUNS and self.probability.has_interval else None


@dataclass
class Comparison:
    metric: str
    groups: Groups
    sections: list[Section]
    improvements: list[Improvement]
    warnings: list[str]


def compare(groups: Groups, metric: str, bounds: Bounds | None = None, minimize: bool = False) -> Comparison:
    """Compare the groups' complete runs by the last value of `metric`, where higher is better.

    A loss, or a metric to `minimize`, is negated, under a name that says so.
    """
    if minimize and bounds is not None:
        bounds = {task: (-high, -low) for task, (low, high) in bounds.items()}
    if (minimize or metric.startswith(LOSSES)) and any(
        run.score(metric) is not None for runs in groups.values() for run in runs
    ):
        groups = {label: [_negated(run, metric) for run in runs] for label, runs in groups.items()}
        metric = f"-{metric}"
    tasks: dict[str, Groups] = {}
    for label, runs in groups.items():
        for run in runs:
            if run.score(metric) is not None:
                tasks.setdefault(run.task, {}).setdefault(label, []).append(run)
    if not tasks:
        raise _nothing_to_compare(groups, metric)
    sections = [_section(task, members, metric) for task, members in tasks.items()]
    scores = {section.title: {row.label: row.scores for row in section.rows} for section in sections}
    labels = [label for label in groups if any(label in members for members in tasks.values())]
    warnings = [*_left_out(groups, metric), *_unfair(tasks)]
    shared = {task: members for task, members in scores.items() if len(members) == len(labels)}
    if len(shared) < len(scores):
        partial = ", ".join(task for task in scores if task not in shared)
        warnings.append(
            f"Not every group ran on {partial}. Groups are compared only on tasks that they share."
        )
    if len(shared) > 1:
        sections.insert(0, _overall(shared, labels, bounds))
        if any(len({len(members[label]) for members in shared.values()}) > 1 for label in labels):
            warnings.append("Tasks have unequal numbers of runs, so some weigh more in the overall score.")
    return Comparison(metric, groups, sections, _improvements(scores, labels), warnings)


def _negated(run: Run, metric: str) -> Run:
    if (score := run.score(metric)) is None:
        return run
    summary = run.summary | {"metrics": {f"-{metric}": -score}}
    return replace(run, summary=summary, curve=[(step, -value) for step, value in run.curve])


def _section(task: str, groups: Groups, metric: str) -> Section:
    rows = [_row(label, runs, metric) for label, runs in groups.items()]
    units = {"updates" if run.offline else ENV_STEPS for runs in groups.values() for run in runs}
    return Section(task, metric, _ranked(rows), ", or offline, ".join(sorted(units)))


def _nothing_to_compare(groups: Groups, metric: str) -> ConfigError:
    known = {
        name for runs in groups.values() for run in runs if run.complete for name in run.summary["metrics"]
    }
    if not known:
        return ConfigError(
            "None of the runs is complete. Repeat the command that started them to finish them."
        )
    return ConfigError(f"No complete run logged {metric}; choose a --metric.{suggest(metric, known)}")


def _ranked(rows: list[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: -row.iqm.value)


def _row(label: str, runs: list[Run], metric: str) -> Row:
    scores = [run.summary["metrics"][metric] for run in runs]
    row = Row(label, scores, statistics.interquartile_mean([scores]), _curve(runs))
    if any(run.options.get("solved.at") is not None or run.status == "solved" for run in runs):
        row.solved = sum(run.status == "solved" for run in runs)
        row.steps_to_solved = statistics.censored_median([run.summary["solved_at_step"] for run in runs])
        # A run stops when it is solved, so its wall time is the time that took.
        seconds = [run.summary["wall_seconds"] if run.status == "solved" else None for run in runs]
        row.seconds_to_solved = statistics.censored_median(seconds)
    return row


def _curve(runs: list[Run]) -> Curve | None:
    """Runs on common steps. A solved run keeps its last value, or the curve would fall as the best leave."""
    if not all(run.curve for run in runs):
        return None
    curves = [np.array(run.curve, dtype=float).T for run in runs]
    ends = [run.curve[-1][0] for run in runs]
    end = min([end for run, end in zip(runs, ends, strict=True) if run.status != "solved"] or [max(ends)])
    start = min(max(run.curve[0][0] for run in runs), end)
    steps = np.unique(np.concatenate([curve[0] for curve in curves]).clip(start, end))
    if len(steps) > CURVE_POINTS:
        steps = np.linspace(start, end, CURVE_POINTS)
    return Curve(steps, *statistics.curve_band([np.interp(steps, *curve) for curve in curves]))


def _overall(scores: Scores, labels: list[str], bounds: Bounds | None) -> Section:
    """Returns of different tasks are on different scales, so each is first mapped to about 0 to 1."""
    scaled: dict[str, list[Array]] = {label: [] for label in labels}
    for task, members in scores.items():
        if bounds is None:
            pooled = np.concatenate(list(members.values()))
            low, high = pooled.min(), pooled.max()
        elif given := bounds.get(task) or bounds.get(task.partition(" ")[0]):
            low, high = given
        else:
            raise ConfigError(f"--bounds has no entry for {task}.{suggest(task, bounds)}")
        for label in labels:
            scaled[label].append((np.array(members[label]) - low) / (high - low or 1))
    rows = [
        Row(label, np.concatenate(tasks).tolist(), statistics.interquartile_mean(tasks))
        for label, tasks in scaled.items()
    ]
    scale = "worst run 0, best run 1" if bounds is None else "by the given bounds"
    return Section(f"All {len(scores)} tasks", f"normalised score ({scale})", _ranked(rows))


def _improvements(scores: Scores, labels: list[str]) -> list[Improvement]:
    found = []
    for a, b in itertools.combinations(labels, 2):
        if shared := [members for members in scores.values() if a in members and b in members]:
            p = statistics.probability_of_improvement([s[a] for s in shared], [s[b] for s in shared])
            runs = min(sum(len(members[label]) for members in shared) for label in (a, b))
            flipped = Improvement(b, a, Estimate(1 - p.value, 1 - p.high, 1 - p.low), runs)
            found.append(Improvement(a, b, p, runs) if p.value >= 0.5 else flipped)
    return sorted(found, key=lambda improvement: -improvement.probability.value)


def _left_out(groups: Groups, metric: str) -> Iterator[str]:
    for label, runs in groups.items():
        reasons = Counter(
            f"without {metric}" if run.complete else run.status for run in runs if run.score(metric) is None
        )
        if reasons:
            why = ", ".join(f"{count} {reason}" for reason, count in reasons.items())
            bias = " Leaving out failures flatters a group." if "failed" in reasons else ""
            yield f"{label}: {reasons.total()} of {len(runs)} runs are left out ({why}).{bias}"


def _unfair(tasks: dict[str, Groups]) -> Iterator[str]:
    """Whatever makes the numbers less comparable than they look."""
    checked = {"steps": "budgets", "solved.at": "goals", "eval.deterministic": "ways of evaluating"}
    for task, members in tasks.items():
        for option, what in checked.items():
            values = {
                label: sorted({configs.show(run.options.get(option)) for run in runs})
                for label, runs in members.items()
            }
            if len({value for found in values.values() for value in found}) > 1:
                each = "; ".join(f"{label} has {' and '.join(found)}" for label, found in values.items())
                yield f"Unequal {what} (--{option}) on {task}: {each}."
        for label, runs in members.items():
            seeds = Counter((configs.digest(method(run)), run.options.get("seed")) for run in runs)
            if len({options for options, _ in seeds}) > 1:
                yield f"{label} mixes runs with different options on {task}."
            if max(seeds.values()) > 1:
                yield f"{label} repeats a seed on {task}, so its runs are not independent."
    fewest = min(len(runs) for members in tasks.values() for runs in members.values())
    if fewest < FEW_RUNS:
        effect = "there is no interval" if fewest == 1 else "intervals come out too narrow"
        yield f"With only {fewest} run{'s' * (fewest > 1)} in a group, {effect}. Use {FEW_RUNS}+ seeds."
