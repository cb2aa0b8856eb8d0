"""Reading what runs achieved, from their folders or from MLflow."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from lightning_rl.config.files import flatten
from lightning_rl.errors import ConfigError, LightningRLError, notices, suggest
from lightning_rl.runs import store
from lightning_rl.runs.delivery import UID_TAG
from lightning_rl.runs.folder import RunFolder
from lightning_rl.runs.journal import read_curve
from lightning_rl.studies import configs
from lightning_rl.studies.folder import read_manifest
from lightning_rl.studies.launcher import COMPLETE

if TYPE_CHECKING:
    from mlflow import MlflowClient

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


def read_folder(path: Path, metric: str = METRIC) -> Run:
    folder = RunFolder(path)
    curve = [point for point in read_curve(folder.metrics, metric) if np.isfinite(point[1])]
    return Run(str(path), flatten(folder.read_config()), folder.read_summary(), curve)


def read_sweep(path: Path, metric: str = METRIC) -> dict[str, list[Run]]:
    """Each variant's runs, with those that never started, so that they are seen to be missing."""
    variants: dict[str, list[Run]] = {}
    for label, entry in read_manifest(path)["variants"].items():
        for seed in entry["seeds"]:
            run = read_folder(run_path(path, label, seed), metric)
            run.options = run.options or entry["options"] | {"seed": seed}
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
            downloads = [_download(client, run_id, metric) for run_id in _training_runs(client, name)]
    except LightningRLError:
        raise
    except Exception as error:
        reason = store.describe_error(error)
        raise LightningRLError(f"Cannot read {name} from {store.public(uri)}: {reason}") from error
    if not any(downloads):
        raise ConfigError(f"The experiment {name} has no training runs whose artifacts can be read.")
    return [run for run in downloads if run]


def _training_runs(client: "MlflowClient", name: str) -> Iterator[str]:
    experiment = client.get_experiment_by_name(name)
    if experiment is None or experiment.lifecycle_stage == "deleted":
        hint = suggest(name, (other.name for other in client.search_experiments()))
        raise ConfigError(f"{store.public(client.tracking_uri)} has no experiment {name}.{hint}")
    token = None
    while True:
        page = client.search_runs([experiment.experiment_id], order_by=["start_time"], page_token=token)
        for run in page:
            if UID_TAG in run.data.tags and run.data.tags.get(store.ROLE_TAG) != "trial":
                yield run.info.run_id
        if not (token := page.token):
            return


def _download(client: "MlflowClient", run_id: str, metric: str) -> Run | None:
    # The files rather than the parameters, which are text and keep a resumed run's first budget.
    with tempfile.TemporaryDirectory() as scratch:
        folder, present = RunFolder(scratch), {file.path for file in client.list_artifacts(run_id)}
        if folder.config.name not in present:
            notices.warning(f"Run {run_id} is left out, since its artifacts hold no {folder.config.name}.")
            return None
        for name in present & {folder.config.name, folder.summary.name}:
            client.download_artifacts(run_id, name, scratch)
        points = {point.step: point.value for point in client.get_metric_history(run_id, metric)}
        return Run(run_id, flatten(folder.read_config()), folder.read_summary(), sorted(points.items()))
