"""The MLflow run that stands for a whole sweep, search or comparison."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from lightning_rl.errors import notices
from lightning_rl.runs import store
from lightning_rl.studies.configs import show

PARENT_TAG = "mlflow.parentRunId"
#: `sweep`, `tune`, `compare` or `trial`. Ordinary runs have none.
ROLE_TAG = "lightning_rl.role"
MAX_TEXT_LENGTH = 5000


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
        self.tag({**(settings.get("tags") or {}), ROLE_TAG: role})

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

    def tag(self, tags: Mapping[str, Any]) -> None:
        for name, value in tags.items():
            self._call("set_tag", store.safe_key(name), show(value)[:MAX_TEXT_LENGTH])

    def log_params(self, params: Mapping[str, Any]) -> None:
        """MLflow's parameters cannot change, so those that the run already has are kept."""
        if not self.live:
            return
        from mlflow.entities import Param

        with self._guard():
            known = self._client.get_run(self.id).data.params
            texts = {store.safe_key(name): str(value)[:MAX_TEXT_LENGTH] for name, value in params.items()}
            self._client.log_batch(self.id, params=[Param(*p) for p in texts.items() if p[0] not in known])

    def log_metrics(self, metrics: Mapping[str, float], step: int = 0) -> None:
        for name, value in metrics.items():
            if math.isfinite(value):
                self._call("log_metric", store.safe_key(name), value, step=step)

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
