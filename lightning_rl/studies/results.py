"""Reading what runs achieved, from their folders or from MLflow."""

import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from lightning_rl.config.files import flatten
from lightning_rl.errors import CheckpointError, ConfigError, LightningRLError, notices, suggest
from lightning_rl.runs import store
from lightning_rl.runs.folder import RunFolder, read_json
from lightning_rl.runs.journal import read_curve
from lightning_rl.runs.keys import key_among
from lightning_rl.runs.link import UID_TAG
from lightning_rl.runs.recovery import config_of, summary_of
from lightning_rl.studies import configs
from lightning_rl.studies.folder import read_manifest
from lightning_rl.studies.launcher import COMPLETE

if TYPE_CHECKING:
    from mlflow import MlflowClient, entities

METRIC = "eval/return"
#: The metrics of which less is better begin with one of these.
LOSSES = ("holdout/", "loss/")


@dataclass
class Run:
    """`source` is a folder or an MLflow run id; `options` are by their flags' names."""

    source: str
    options: dict[str, Any]
    summary: dict[str, Any] = field(default_factory=dict)
    curve: list[tuple[int, float]] = field(default_factory=list)

    @property
    def status(self) -> str:
        return self.summary.get("status", "unfinished")

    @property
    def complete(self) -> bool:
        return self.status in COMPLETE

    @property
    def budget(self) -> int:
        return self.options["steps"]

    @property
    def offline(self) -> bool:
        return any(configs.within(name, ("data.dataset",)) for name in self.options)

    @property
    def step(self) -> int | None:
        """How much of the budget it has spent, if it has ended."""
        return self.summary.get("updates" if self.offline else "env_steps")

    @property
    def task(self) -> str:
        """The environment with its arguments, or else the data set."""
        prefix = "data.env_kwargs."
        given = {k.removeprefix(prefix): v for k, v in sorted(self.options.items()) if k.startswith(prefix)}
        return f"{configs.subject(self.options)} {configs.describe(given)}".strip()

    def score(self, metric: str) -> float | None:
        """The metric's last value, if the run is complete."""
        return self.summary["metrics"].get(metric) if self.complete else None


def run_path(sweep: Path, label: str, seed: int) -> Path:
    return sweep / configs.folder_name(label) / f"seed_{seed}"


def read_folder(path: Path, metric: str = METRIC, options: dict[str, Any] | None = None) -> Run:
    """`options` stand in if the folder cannot tell its own."""
    folder = RunFolder(path)
    curve = [point for point in read_curve(folder.metrics, metric) if np.isfinite(point[1])]
    try:
        options = flatten(config_of(folder))
    except CheckpointError:
        if options is None:
            raise
    return Run(str(path), options, summary_of(folder), curve)


def read_or_skip(path: Path, metric: str, options: dict[str, Any] | None = None) -> Run | None:
    """None, with a notice, for a run that is too damaged to read."""
    try:
        return read_folder(path, metric, options)
    except (CheckpointError, OSError) as error:
        notices.warning(f"The run {path} is left out. {error}")
        return None


def read_sweep(path: Path, metric: str = METRIC) -> dict[str, list[Run]]:
    """Each variant's runs, with those that never started, so that they are seen to be missing."""
    variants: dict[str, list[Run]] = {}
    for label, entry in read_manifest(path)["variants"].items():
        for seed in entry["seeds"]:
            folder, options = (
                RunFolder(run_path(path, label, seed)),
                entry.get("options", {}) | {"seed": seed},
            )
            run = read_or_skip(folder.path, metric, options) or Run(
                str(folder.path), options, {"status": "damaged"}
            )
            variants.setdefault(label, []).append(run)
    return variants


def read_experiment(uri: str, name: str, metric: str = METRIC) -> list[Run]:
    """An experiment's training runs, less the trials of searches. Needs none of their folders."""
    database = store.database_path(uri)
    if database is not None and not database.is_file():
        raise ConfigError(f"There is no MLflow store at {database}. Name one with --mlflow.tracking_uri.")
    try:
        with store.impatient():
            client = store.open_client(uri)
            downloads = [_download(client, run, metric) for run in _training_runs(client, name)]
    except LightningRLError:
        raise
    except Exception as error:
        reason = store.describe_error(error, uri)
        raise LightningRLError(f"Cannot read {name} from {store.public(uri)}: {reason}") from None
    if not any(downloads):
        raise ConfigError(f"The experiment {name} has no training runs whose artifacts can be read.")
    return [run for run in downloads if run]


def _training_runs(client: "MlflowClient", name: str) -> Iterator["entities.Run"]:
    experiment = client.get_experiment_by_name(name)
    if experiment is None or experiment.lifecycle_stage == "deleted":
        hint = suggest(name, (other.name for other in client.search_experiments()))
        raise ConfigError(f"{store.public(client.tracking_uri)} has no experiment {name}.{hint}")
    token = None
    while True:
        page = client.search_runs([experiment.experiment_id], order_by=["start_time"], page_token=token)
        for run in page:
            if UID_TAG in run.data.tags and run.data.tags.get(store.ROLE_TAG) != "trial":
                yield run
        if not (token := page.token):
            return


def _download(client: "MlflowClient", run: "entities.Run", metric: str) -> Run | None:
    run_id = run.info.run_id
    # The files rather than the parameters, which are text and keep a resumed run's first budget.
    with tempfile.TemporaryDirectory() as scratch:
        folder = RunFolder(scratch)
        try:
            present = {file.path for file in client.list_artifacts(run_id)}
            if folder.config.name not in present:
                raise CheckpointError(f"its artifacts hold no {folder.config.name}.")
            for name in present & {folder.config.name, folder.summary.name}:
                client.download_artifacts(run_id, name, scratch)
            read_json(folder.summary)  # Raises, since no checkpoint is here to stand in.
            options, summary = flatten(config_of(folder)), folder.read_summary()
        except Exception as error:
            client.get_run(run_id)  # Raises if the trouble is the store's, and not this run's.
            reason = store.describe_error(error, client.tracking_uri).replace(f"{scratch}{os.sep}", "its ")
            notices.warning(f"Run {run_id} is left out, since {reason}")
            return None
    key = key_among(run.data.metrics, metric)
    points = {point.step: point.value for point in client.get_metric_history(run_id, key)}
    return Run(run_id, options, summary, sorted(points.items()))
