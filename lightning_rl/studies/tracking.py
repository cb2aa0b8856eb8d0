"""The MLflow run that stands for a whole sweep, search or comparison."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from lightning_rl.errors import notices
from lightning_rl.runs import store
from lightning_rl.studies.configs import show

PARENT_TAG = "mlflow.parentRunId"


class StudyRun:
    """Reopens `run_id` or creates a run, and ends it with its `with` block.

    `settings` is the `mlflow` section of a config. The results are all on disk, so a store that fails
    gets one warning and is then left alone.
    """

    def __init__(self, settings: Mapping[str, Any], role: str, name: str, run_id: str | None = None) -> None:
        self.id = run_id
        self.failed = False
        self._client: Any = None
        if not settings.get("enabled", True):
            return
        self._uri = store.resolve_uri(settings.get("tracking_uri"))
        with self._guard():
            self._client = store.open_client(self._uri)
            experiment = store.experiment_id(self._client, settings["experiment"])
            name = settings.get("run_name") or name
            found = run_id and self._client.search_runs([experiment], f"attributes.run_id = '{run_id}'")
            if not found:
                self.id = self._client.create_run(experiment, run_name=name).info.run_id
            self._client.update_run(self.id, status="RUNNING", name=name)
        self.annotate({}, {**(settings.get("tags") or {}), store.ROLE_TAG: role})

    def __enter__(self) -> "StudyRun":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, KeyboardInterrupt | SystemExit):
            status = "KILLED"
        else:
            status = "FAILED" if error or self.failed else "FINISHED"
        self._call("set_terminated", status)

    @property
    def live(self) -> bool:
        return self._client is not None

    @property
    def child_tags(self) -> dict[str, str]:
        return {PARENT_TAG: self.id} if self.id else {}

    def annotate(self, params: Mapping[str, Any], tags: Mapping[str, Any]) -> None:
        if self.live and self.id:
            with self._guard():
                store.annotate(self._client, self.id, params, {k: show(value) for k, value in tags.items()})

    def log_metrics(self, metrics: Mapping[str, float], step: int = 0) -> None:
        if self.live:
            self._call("log_batch", store.points(metrics, step), synchronous=True)

    def log_file(self, path: Path) -> None:
        self._call("log_artifact", str(path))

    def _call(self, method: str, *args: Any, **kwargs: Any) -> None:
        if self.live:
            with self._guard():
                getattr(self._client, method)(self.id, *args, **kwargs)

    @contextlib.contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            with store.impatient():
                yield
        except Exception as error:
            self._client = None
            where, why = store.public(self._uri), store.describe_error(error)
            notices.warning(f"MLflow at {where} failed ({why}). The results are kept on disk.")
