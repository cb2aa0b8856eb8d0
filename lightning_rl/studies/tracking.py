"""The MLflow run that stands for a whole sweep, search or comparison."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_rl.errors import notices
from lightning_rl.runs import store
from lightning_rl.runs.keys import Keys
from lightning_rl.studies.configs import show

if TYPE_CHECKING:
    from mlflow import MlflowClient

PARENT_TAG = "mlflow.parentRunId"


class StudyRun:
    """Reopens `run_id` or creates a run, and ends it with its `with` block.

    `settings` is the `mlflow` section of a config. The results are all on disk, so a store that fails
    gets one warning and is then left alone.
    """

    def __init__(self, settings: Mapping[str, Any], role: str, name: str, run_id: str | None = None) -> None:
        self.id, self._keys, self._users_tags = run_id, Keys(), settings.get("tags") or {}
        self.failed = False
        self._client: MlflowClient | None = None
        if not settings.get("enabled", True):
            return
        self._uri = store.resolve_uri(settings.get("tracking_uri"))
        with self._guard():
            self._client = store.open_client(self._uri)
            experiment = store.experiment_id(self._client, settings["experiment"])
            name = settings.get("run_name") or name
            if not (self.id and self._client.search_runs([experiment], f"attributes.run_id = '{self.id}'")):
                self.id = self._client.create_run(experiment, run_name=name).info.run_id
            self._client.update_run(self.id, status="RUNNING", name=name)
        self.annotate({}, {store.ROLE_TAG: role})

    def __enter__(self) -> "StudyRun":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, KeyboardInterrupt | SystemExit):
            status = "KILLED"
        else:
            status = "FAILED" if error or self.failed else "FINISHED"
        self._call(lambda client, run: client.set_terminated(run, status))

    @property
    def live(self) -> bool:
        return self._client is not None

    @property
    def child_tags(self) -> dict[str, str]:
        return {PARENT_TAG: self.id} if self.id else {}

    def annotate(self, params: Mapping[str, object], tags: Mapping[str, object]) -> None:
        def send(client: "MlflowClient", run: str) -> None:
            shown = {name: show(value) for name, value in {**tags, **self._users_tags}.items()}
            store.annotate(client, run, params, shown)

        self._call(send)

    def log_metrics(self, metrics: Mapping[str, float], step: int = 0) -> None:
        def send(client: "MlflowClient", run: str) -> None:
            client.log_batch(run, store.points(metrics, step, keys=self._keys), synchronous=True)

        self._call(send)

    def log_file(self, path: Path) -> None:
        def send(client: "MlflowClient", run: str) -> None:
            try:
                client.log_artifact(run, str(path))
            except Exception as error:
                store.open_client(self._uri).get_run(run)  # Raises if the trouble is not this file's.
                notices.warning(f"MLflow refused {path}: {store.describe_error(error, self._uri)}")

        self._call(send)

    def _call(self, action: Callable[["MlflowClient", str], object]) -> None:
        if self._client is not None and self.id:
            with self._guard():
                action(self._client, self.id)

    @contextlib.contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            with store.impatient():
                yield
        except Exception as error:
            self._client = None
            where, why = store.public(self._uri), store.describe_error(error, self._uri)
            notices.warning(f"MLflow at {where} failed ({why}). The results are kept on disk.")
