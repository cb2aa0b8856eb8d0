"""The run folder's config, metrics and summary."""

import contextlib
import math
import traceback
from collections.abc import Mapping
from typing import Any

import yaml
from lightning.pytorch import Callback, Trainer

from lightning_rl.errors import CheckpointError
from lightning_rl.runs.folder import FORMAT_VERSION, RunFolder, read_json, write_json, write_text
from lightning_rl.runs.journal import Journal


class RunRecord(Callback):
    """Writes `config.yaml`, `metrics.jsonl` and `summary.json`, and keeps other processes out."""

    def __init__(self) -> None:
        self._journal: Journal | None = None
        self._lock: Any = None

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        self.folder = RunFolder(trainer.default_root_dir)
        self._lock = self.folder.lock()

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._open(pl_module)

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._algorithm = pl_module
        pl_module.listeners.append(self._write)

    def _open(self, algorithm: Any) -> Journal:
        """Only once every check has passed, so that a refused command leaves the folder as it was."""
        if self._journal is None:
            for stale in (self.folder.summary, self.folder.error):
                stale.unlink(missing_ok=True)
            write_text(self.folder.config, yaml.safe_dump(algorithm.describe_run(), sort_keys=False))
            self._journal = Journal(self.folder.metrics)
            self.on_open(algorithm)
        return self._journal

    def on_open(self, algorithm: Any) -> None:
        """For subclasses: the folder is about to get metrics."""

    def on_close(self) -> None:
        """For subclasses: the summary is written."""

    def _write(self, metrics: Mapping[str, float]) -> None:
        clock = self._algorithm.clock
        try:
            self._open(self._algorithm).write(metrics, clock.env_steps, clock.seconds)
        except OSError as error:
            raise CheckpointError(f"Cannot write {self.folder.metrics}: {error.strerror}.") from error

    def teardown(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        if (
            not self.folder.summary.exists()
        ):  # Killed after its last checkpoint, so there was nothing to train.
            self._open(pl_module)
        self._close(pl_module, pl_module.clock.status)

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        failed = isinstance(exception, Exception)
        with contextlib.suppress(OSError):  # A full disk must not hide the first error.
            if failed and self._journal is not None:
                write_text(self.folder.error, "".join(traceback.format_exception(exception)))
        with contextlib.suppress(OSError):
            self._close(pl_module, "failed" if failed else "interrupted")

    def _close(self, algorithm: Any, status: str) -> None:
        journal, lock, self._journal, self._lock = self._journal, self._lock, None, None
        with contextlib.ExitStack() as cleanup:
            if lock is not None:
                cleanup.callback(lock.release)
            if self._write in algorithm.listeners:
                algorithm.listeners.remove(self._write)
            if journal is not None:
                cleanup.callback(self.on_close)
                journal.close()
                write_json(self.folder.summary, self._summary(algorithm.clock, status))

    def _summary(self, clock: Any, status: str) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "status": status,
            "env_steps": clock.env_steps,
            "updates": clock.updates,
            "solved_at_step": clock.solved_at_step,
            "wall_seconds": round(clock.seconds, 3),
            "mlflow_run_id": read_json(self.folder.delivered).get("run_id"),
            "metrics": {name: value for name, value in sorted(clock.latest.items()) if math.isfinite(value)},
        }
