"""Searching a space of options with Optuna."""

import contextlib
import warnings
from collections import deque
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import optuna
import yaml
from optuna.trial import TrialState

from lightning_rl.config.files import dump_yaml, flatten
from lightning_rl.config.scalars import as_count, escape
from lightning_rl.errors import ConfigError, LightningRLError, TrainingError, suggest
from lightning_rl.runs.folder import RunFolder, write_text
from lightning_rl.runs.journal import read_curve
from lightning_rl.runs.store import ROLE_TAG
from lightning_rl.studies import configs
from lightning_rl.studies.folder import StudyFolder
from lightning_rl.studies.launcher import Launcher, Recipe, Resolved, is_complete, log_path
from lightning_rl.studies.pool import Outcome
from lightning_rl.studies.results import METRIC, Run, read_folder
from lightning_rl.studies.space import Range, Space
from lightning_rl.studies.spreadsheet import write_rows
from lightning_rl.studies.statistics import Estimate, interquartile_mean
from lightning_rl.studies.sweep import Variant, sweep
from lightning_rl.studies.tracking import StudyRun

#: Trial n trains on this seed plus n, far from the seeds that confirmations and sweeps count up from 0.
FIRST_TRIAL_SEED = 1_000_000
#: Trials evaluate at different steps, so they are compared at each tenth of the budget, from the third on.
STAGES, FIRST_PRUNED_STAGE = 10, 3
STUDY_NAME = "tune"
STATES = {TrialState.COMPLETE: "complete", TrialState.PRUNED: "pruned", TrialState.FAIL: "failed"}


@dataclass
class Search:
    """The options of `tune` itself; its help says what they mean."""

    trials: int
    objective: str | None
    prune: bool
    startup_trials: int
    seed: int
    confirm_seeds: int
    metric: str = METRIC
    minimize: bool = False


@dataclass
class TuneResult:
    trial: int
    params: dict[str, Any]
    objective: str
    value: float
    preset: Path
    confirmed: Estimate | None = None
    failures: int = 0


def show_score(value: float) -> str:
    return f"{value:,.2f}" if abs(value) >= 1 or not value else f"{value:.3g}"


def objective_value(run: Run, objective: str) -> float:
    """The last score; or, for `curve`, their mean over the budget, where a solved run keeps its last."""
    steps, scores = np.array(run.curve).T
    if objective == "final" or len(steps) == 1:
        return float(scores[-1])
    end = max(run.budget, steps[-1])
    area = np.trapezoid(scores, steps) + scores[-1] * (end - steps[-1])
    return float(area / (end - steps[0]))


def tune(launcher: Launcher, path: Path, recipe: Recipe, space: Space, search: Search) -> TuneResult:
    """Bring the study in `path` up to `search.trials` trials, then write and confirm the best."""
    config, defaults = _check(launcher, recipe, space, search.metric)
    options = configs.essentials(config)
    # Solved runs all end near the same return, so what tells them apart is how soon they get there.
    objective = search.objective or ("curve" if options.get("solved.at") is not None else "final")
    identity = {name: value for name, value in options.items() if name not in space}
    identity |= {f"space.{name}": dimension.describe() for name, dimension in space.items()}
    identity |= {"objective": objective, "mlflow.experiment": config["mlflow"]["experiment"]}
    identity |= {"metric": search.metric, "minimize": search.minimize}
    defaults |= {"metric": METRIC, "minimize": False}
    with StudyFolder(path, "tune") as folder:
        folder.refuse_changes(folder.manifest.get("options", identity), identity, defaults)
        folder.save(options=identity)
        name, run_id = path.resolve().name, folder.manifest.get("mlflow_run_id")
        with StudyRun(config["mlflow"], "tune", name, run_id) as parent:
            folder.save(mlflow_run_id=parent.id)
            parent.annotate(identity, {"tune_dir": str(path.resolve())})
            trials = _Trials(launcher, path, recipe, space, search, objective, parent)
            with contextlib.closing(trials):
                trials.run()
                result = trials.conclude()
            if search.confirm_seeds:
                _confirm(launcher, folder, result, search, config["mlflow"], parent)
    return result


def _check(launcher: Launcher, recipe: Recipe, space: Space, metric: str) -> Resolved:
    """Try the base config, then each choice and each end of each range. Returns the base, resolved."""
    points: list[dict[str, Any]] = [{}]
    points += [{name: value} for name, dimension in space.items() for value in dimension.extremes]
    resolved = launcher.resolve({configs.describe(point): [*recipe, point, {"seed": 0}] for point in points})
    for name, span in space.items():
        if isinstance(span, Range):
            # The option's type decides, so that {low: 0, high: 1} for a float is not just 0 or 1.
            kind = type(flatten(resolved[configs.describe({name: span.low})].config).get(name))
            if kind is float:
                span.low, span.high = float(span.low), float(span.high)
            elif kind is int:
                span.low, span.high, span.step = map(as_count, (span.low, span.high, span.step))
    if metric.startswith(("eval/", "holdout/")) and any(
        config["eval"]["every"] == 0 and not config["eval"]["every_seconds"]
        for config, _ in resolved.values()
    ):
        raise ConfigError("Trials are scored by their evaluations, and --eval.every is 0.")
    if metric.startswith("eval/") and not resolved[""].config["data"]["env"]:
        raise ConfigError(
            "Trials are scored by their evaluations, which need a --data.env. Or name a --metric."
        )
    return resolved[""]


@dataclass
class _Trials:
    """Only this process touches the study; the trials' processes ask it whether to go on."""

    launcher: Launcher
    path: Path
    recipe: Recipe
    space: Space
    search: Search
    objective: str
    parent: StudyRun

    def __post_init__(self) -> None:
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self.storage = optuna.storages.RDBStorage(f"sqlite:///{self.path.resolve() / 'optuna.db'}")
        pruner = optuna.pruners.MedianPruner(self.search.startup_trials, FIRST_PRUNED_STAGE)
        self.study = optuna.create_study(
            storage=self.storage,
            study_name=STUDY_NAME,
            direction="minimize" if self.search.minimize else "maximize",
            pruner=pruner if self.search.prune else optuna.pruners.NopPruner(),
            load_if_exists=True,
        )

    def close(self) -> None:
        self.storage.remove_session()
        self.storage.engine.dispose()

    def folder(self, number: int) -> RunFolder:
        return RunFolder(self.path / "trials" / f"trial_{number:03d}")

    def run(self) -> None:
        unfinished = deque(trial.number for trial in self.study.trials if trial.state == TrialState.RUNNING)
        asked, pool = len(self.study.trials), self.launcher.pool
        done = asked - len(unfinished)
        print(
            f"Search in {self.path}: {done} of {max(self.search.trials, asked)} trials are done.", flush=True
        )
        while unfinished or asked < self.search.trials or pool.running:
            while not pool.full and (unfinished or asked < self.search.trials):
                self._start(unfinished.popleft() if unfinished else asked)
                asked = len(self.study.trials)
            self._finish(*self.launcher.next_ended())

    def _start(self, number: int) -> None:
        # Seeded per trial: one seed for the process would repeat the first trials after a restart.
        seed = int(np.random.SeedSequence([self.search.seed, number]).generate_state(1)[0])
        with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
            self.study.sampler = optuna.samplers.TPESampler(
                n_startup_trials=self.search.startup_trials, seed=seed, constant_liar=True
            )
        if number < len(self.study.trials):
            # A killed search's trial may still be saving, and that must not count as its failure.
            self.folder(number).lock().release()
            study_id = self.storage.get_study_id_from_name(STUDY_NAME)
            trial_id = self.storage.get_trial_id_from_study_id_trial_number(study_id, number)
            trial = optuna.Trial(self.study, trial_id)
        else:
            trial = self.study.ask()
        params = {name: dimension.suggest(trial, name) for name, dimension in self.space.items()}
        trial.set_user_attr("options", params)
        recipe = [*self.recipe, params, {"seed": FIRST_TRIAL_SEED + number}]
        tags = self.parent.child_tags | {ROLE_TAG: "trial"}
        watch = partial(self._should_stop, trial)
        self.launcher.start(trial, f"trial {number}", recipe, self.folder(number), tags, watch)

    def _state(self, trial: optuna.Trial) -> optuna.trial.FrozenTrial:
        return self.study.get_trials(deepcopy=False)[trial.number]

    def _should_stop(self, trial: optuna.Trial, evaluation: tuple[int, int, dict[str, float]]) -> bool:
        step, budget, metrics = evaluation
        stage, state = step * STAGES // budget, self._state(trial)
        if (
            state.state == TrialState.RUNNING
            and (score := metrics.get(self.search.metric)) is not None
            and 0 < stage < STAGES
            and stage not in state.intermediate_values
        ):
            trial.report(score, stage)
            if trial.should_prune():
                # At once, so that a kill while the run winds down does not bring it back.
                self.study.tell(trial, state=TrialState.PRUNED)
        return self._state(trial).state == TrialState.PRUNED

    def _finish(self, trial: optuna.Trial, outcome: Outcome) -> None:
        folder = self.folder(trial.number)
        if self._state(trial).state == TrialState.PRUNED:
            news = f"pruned at step {read_curve(folder.metrics, self.search.metric)[-1][0]:,}"
        elif is_complete(folder):
            if not (run := read_folder(folder.path, metric := self.search.metric)).curve:
                hint = suggest(metric, run.summary["metrics"])
                raise ConfigError(f"Trials are scored by {metric}, which this algorithm does not log.{hint}")
            # A solved run keeps its score, or slower trials would only be measured against each other.
            for stage in range(run.curve[-1][0] * STAGES // run.budget, STAGES):
                if stage and stage not in self._state(trial).intermediate_values:
                    trial.report(run.curve[-1][1], stage)
            value = objective_value(run, self.objective)
            self.study.tell(trial, value)
            self.parent.log_metrics({"tune/value": value, "tune/best": self.study.best_value}, trial.number)
            news = f"scored {show_score(value)} (best {show_score(self.study.best_value)})"
        elif outcome.stopped:
            raise LightningRLError(f"Trial {trial.number}: {outcome.error} The same command resumes.")
        else:
            self.study.tell(trial, state=TrialState.FAIL)
            news = f"failed. {outcome.error or 'It stopped early.'} See {log_path(folder)}"
        print(f"trial {trial.number} [{_rounded(trial.user_attrs['options'])}]: {news}", flush=True)

    def conclude(self) -> TuneResult:
        """Write `trials.csv` and `best.yaml`."""
        trials = self.study.trials
        rows = [
            {"trial": trial.number, "state": STATES.get(trial.state, "running"), "value": trial.value}
            | trial.user_attrs["options"]
            for trial in trials
        ]
        write_rows(self.path / "trials.csv", rows)
        self.parent.log_file(self.path / "trials.csv")
        if not any(trial.state == TrialState.COMPLETE for trial in trials):
            raise TrainingError(
                f"None of the {len(trials)} trials completed; see {log_path(self.folder(0))}. "
                "Once the cause is fixed, raise --trials or choose another --tune_dir."
            )
        best = self.study.best_trial
        params, preset = best.user_attrs["options"], self.path / "best.yaml"
        config = self.folder(best.number).read_config()
        config = {name: value for name, value in config.items() if name not in ("seed", "mlflow")}
        heading = " ".join(f"Trial {best.number}, the best of {len(trials)}: {_rounded(params)}".split())
        write_text(preset, f"# {heading}\n{dump_yaml(config)}")
        self.parent.log_file(preset)
        self.parent.annotate({}, {f"best.{k}": x for k, x in ({"trial": best.number} | params).items()})
        return TuneResult(best.number, params, self.objective, self.study.best_value, preset)


def _rounded(params: dict[str, Any]) -> str:
    return configs.describe({k: f"{v:.4g}" if isinstance(v, float) else v for k, v in params.items()})


def _confirm(
    launcher: Launcher,
    folder: StudyFolder,
    result: TuneResult,
    search: Search,
    settings: dict[str, Any],
    parent: StudyRun,
) -> None:
    """Train the preset on new seeds, since the best of many noisy scores is partly luck."""
    tags = (settings["tags"] or {}) | parent.child_tags
    settings = settings | {"run_name": f"confirm trial {result.trial}", "tags": tags}
    recipe = [yaml.safe_load(result.preset.read_bytes()), {"mlflow": escape(settings)}]
    place = f"confirm/trial_{result.trial:03d}"
    folder.save(confirmation=place)
    confirmation = sweep(launcher, folder.path / place, [Variant({}, recipe)], range(search.confirm_seeds))
    result.failures = len(confirmation.failures)
    parent.failed = bool(result.failures)
    runs = [read_folder(Path(run.source), search.metric) for run in confirmation.runs if run.complete]
    if values := [objective_value(run, result.objective) for run in runs if run.curve]:
        result.confirmed = interquartile_mean([values])
        parent.log_metrics(result.confirmed.as_metrics("tune/confirmed"))
