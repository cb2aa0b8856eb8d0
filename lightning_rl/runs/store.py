"""Opening an MLflow store so that a bare `mlflow ui` finds it and simultaneous starts are safe."""

import json
import logging
import math
import os
import re
import time
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock

from lightning_rl.backend.processes import variables
from lightning_rl.errors import ConfigError

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Metric

DEFAULT_EXPERIMENT = "lightning_rl"
#: The command that made a run, or `trial`. Ordinary training runs have none.
ROLE_TAG = "lightning_rl.role"
MAX_TEXT_LENGTH = 6000
SQLITE = "sqlite:///"
DEFAULT_URI = f"{SQLITE}mlflow.db"
# MLflow's defaults retry a dead server for minutes.
CLIENT_ENVIRONMENT = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
}


def resolve_uri(uri: str | None = None, request: Mapping[str, Any] | None = None) -> str:
    """The option, else `MLFLOW_TRACKING_URI`, else the store in a run's `request`, else `./mlflow.db`.

    A file's is absolute, as MLflow caches by it.
    """
    uri = uri or os.environ.get("MLFLOW_TRACKING_URI") or earlier_uri(request or {}) or DEFAULT_URI
    if uri.startswith(SQLITE):
        return SQLITE + str(Path(uri.removeprefix(SQLITE)).expanduser().resolve())
    if uri.startswith("file:") or not ("://" in uri or uri.startswith("databricks")):
        raise ConfigError(
            f"The tracking URI {uri} is a plain path, which MLflow does not accept. "
            "Use sqlite:///path/to/mlflow.db or a server's address."
        )
    return uri


def database_path(uri: str) -> Path | None:
    return Path(uri.removeprefix(SQLITE)) if uri.startswith(SQLITE) else None


def earlier_uri(request: Mapping[str, Any]) -> str | None:
    """The store that a run logged to before, unless that was a file which is gone."""
    uri = request.get("uri", "")
    database = database_path(uri)
    return None if not uri or (database is not None and not database.exists()) else uri


def public(uri: str) -> str:
    """The URI without its password, for files and messages."""
    return re.sub(r"(?<=://)[^/\s]*@", "", uri)


def describe_error(error: Exception) -> str:
    """One line, without the password that MLflow's messages repeat."""
    return public(" ".join(str(error).split()))[:200]


def impatient() -> AbstractContextManager[None]:
    """Have MLflow give up on a dead server at once, unless the user has set its retries."""
    return variables(**{name: value for name, value in CLIENT_ENVIRONMENT.items() if name not in os.environ})


def safe_key(name: str) -> str:
    """A metric, parameter or tag name that MLflow accepts."""
    parts = re.sub(r"[^\w .:/-]", "_", name).split("/")
    return "/".join(part if part.strip(".") else "_" for part in parts).lstrip(".")[:250]


def points(metrics: Mapping[str, float], step: int, when: float | None = None) -> list["Metric"]:
    """The finite metrics as MLflow's, at a Unix time or now."""
    from mlflow.entities import Metric

    stamp = int(1000 * (time.time() if when is None else when))
    return [Metric(safe_key(name), x, stamp, step) for name, x in metrics.items() if math.isfinite(x)]


def annotate(client: "MlflowClient", run_id: str, params: Mapping[str, Any], tags: Mapping[str, Any]) -> None:
    """MLflow's parameters cannot change, so those that the run already has are kept."""
    from mlflow.entities import Param, RunTag

    def texts(values: Mapping[str, Any]) -> dict[str, str]:
        return {safe_key(name): str(value)[:MAX_TEXT_LENGTH] for name, value in values.items()}

    known = client.get_run(run_id).data.params
    client.log_batch(
        run_id,
        params=[Param(key, text) for key, text in texts(params).items() if key not in known],
        tags=[RunTag(key, text) for key, text in texts(tags).items()],
        synchronous=True,
    )


def log_dataset(client: "MlflowClient", run_id: str, about: Mapping[str, Any]) -> None:
    """MLflow ignores one that the run already has."""
    from mlflow.entities import Dataset, DatasetInput, InputTag

    source, profile = json.dumps({"uri": about["source"]}), json.dumps(about["profile"])
    dataset = Dataset(about["name"][-500:], about["digest"][:36], "local", source, profile=profile)
    context = InputTag("mlflow.data.context", "training" if about["offline"] else "prefill")
    client.log_inputs(run_id, [DatasetInput(dataset, [context])])


def _creation_lock(uri: str) -> AbstractContextManager[object]:
    # Processes that create the tables or an experiment at once crash.
    database = database_path(uri)
    if database is None:
        return nullcontext()
    database.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(f"{database}.lock")


def open_client(uri: str) -> "MlflowClient":
    """A client for a resolved URI. A new SQLite store is created here."""
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    from mlflow import MlflowClient

    for name in ("mlflow", "alembic"):
        logging.getLogger(name).setLevel(logging.WARNING)
    with _creation_lock(uri):
        client = MlflowClient(uri, registry_uri=uri)
        client.get_experiment_by_name(DEFAULT_EXPERIMENT)
    return client


def experiment_id(client: "MlflowClient", name: str) -> str:
    """The experiment of this name, created or restored if need be."""
    from mlflow.exceptions import MlflowException

    database = database_path(client.tracking_uri)
    artifacts = (database.parent / "mlruns" / "artifacts").as_uri() if database else None
    with _creation_lock(client.tracking_uri):
        experiment = client.get_experiment_by_name(name)
        if experiment is None:
            try:
                # The tag tells the UI that these are training runs, not traces.
                kind = {"mlflow.experimentKind": "custom_model_development"}
                return client.create_experiment(name, artifacts, kind)
            except MlflowException:
                experiment = client.get_experiment_by_name(name)  # Another machine was first.
                if experiment is None:
                    raise
        if experiment.lifecycle_stage == "deleted":
            client.restore_experiment(experiment.experiment_id)
    return experiment.experiment_id
