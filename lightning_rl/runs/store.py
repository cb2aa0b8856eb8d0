"""Opening an MLflow store so that a bare `mlflow ui` finds it and simultaneous starts are safe."""

import json
import logging
import math
import os
import time
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock

from lightning_rl.backend.processes import variables
from lightning_rl.errors import ConfigError
from lightning_rl.runs.credentials import check_uri, hide
from lightning_rl.runs.credentials import public as public
from lightning_rl.runs.keys import Keys

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Metric

DEFAULT_EXPERIMENT = "lightning_rl"
#: The command that made a run, or `trial`. Ordinary training runs have none.
ROLE_TAG = "lightning_rl.role"
MAX_TEXT_LENGTH = 6000
SQLITE = "sqlite:///"
DEFAULT_URI = f"{SQLITE}mlflow.db"
# Half a minute of retries for a busy server, or as long as its Retry-After asks. MLflow's take minutes.
CLIENT_ENVIRONMENT = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "5",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
}


def resolve_uri(uri: str | None = None, request: Mapping[str, Any] | None = None) -> str:
    """The option, else `MLFLOW_TRACKING_URI`, else the store in a run's `request`, else `./mlflow.db`.

    A file's is absolute, as MLflow caches by it.
    """
    uri = uri or os.environ.get("MLFLOW_TRACKING_URI") or earlier_uri(request or {}) or DEFAULT_URI
    if uri.startswith("file:") or not ("://" in uri or uri.startswith("databricks")):
        raise ConfigError(
            f"The tracking URI {public(uri)} is a plain path, which MLflow does not accept. "
            "Use sqlite:///path/to/mlflow.db or a server's address."
        )
    check_uri(uri)
    return _absolute(uri)


def _absolute(uri: str) -> str:
    database = database_path(uri)
    return uri if database is None else SQLITE + str(database.expanduser().resolve())


def database_path(uri: str) -> Path | None:
    return Path(uri.removeprefix(SQLITE)) if uri.startswith(SQLITE) else None


def earlier_uri(request: Mapping[str, Any]) -> str | None:
    """The store that a run logged to before, unless that was a file which is gone."""
    uri = request.get("uri", "")
    database = database_path(uri)
    return None if not uri or (database is not None and not database.exists()) else uri


def registry_uri(uri: str) -> str:
    """Where models are registered: `MLFLOW_REGISTRY_URI`, else the tracking store `uri`."""
    return _absolute(os.environ.get("MLFLOW_REGISTRY_URI") or uri)


def describe_error(error: Exception, uri: str | None = None) -> str:
    """One line, without the credentials that MLflow's messages repeat."""
    if "too many 429 error responses" in str(error):  # urllib3's words, once its retries are spent.
        return "the server kept answering 429, too many requests"
    return " ".join(hide(str(error), uri).split())[:200]


def impatient() -> AbstractContextManager[None]:
    """Have MLflow give up on a server soon, unless the user has set its retries."""
    return variables(**{name: value for name, value in CLIENT_ENVIRONMENT.items() if name not in os.environ})


def points(
    metrics: Mapping[str, float], step: int, when: float | None = None, keys: Keys | None = None
) -> list["Metric"]:
    """The finite metrics as MLflow's, at a Unix time or now. `keys` knows the run's other metrics."""
    from mlflow.entities import Metric

    stamp, named = int(1000 * (time.time() if when is None else when)), (keys or Keys()).rename(metrics)
    return [Metric(key, x, stamp, step) for key, x in named.items() if math.isfinite(x)]


def texts(values: Mapping[str, Any]) -> dict[str, str]:
    """Parameters or tags, as MLflow stores them."""
    return {key: str(value)[:MAX_TEXT_LENGTH] for key, value in Keys().rename(values).items()}


def annotate(client: "MlflowClient", run_id: str, params: Mapping[str, Any], tags: Mapping[str, Any]) -> None:
    """MLflow's parameters cannot change, so those that the run already has are kept."""
    from mlflow.entities import Param, RunTag

    known = client.get_run(run_id).data.params if params else {}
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


def _knock(uri: str) -> None:
    """Raises at once if no server is there. Any answer shows one, which is then worth MLflow's retries."""
    from mlflow.utils.credentials import get_default_host_creds
    from mlflow.utils.rest_utils import http_request

    server = get_default_host_creds(uri)
    http_request(server, "/health", "GET", max_retries=0, retry_codes=(), raise_on_status=False)


def open_client(uri: str) -> "MlflowClient":
    """A client for a resolved URI. A new SQLite store is created here."""
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    from mlflow import MlflowClient

    for name in ("mlflow", "alembic"):
        logging.getLogger(name).setLevel(logging.WARNING)
    if uri.startswith("http"):
        _knock(uri)
    with _creation_lock(uri):
        return MlflowClient(uri, registry_uri=registry_uri(uri))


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
