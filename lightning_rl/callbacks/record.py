"""The run folder's config, metrics and summary."""

import contextlib
import traceback
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, SupportsFloat, cast

from filelock import BaseFileLock
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.loggers.logger import DummyLogger

from lightning_rl.backend.lightning_internals import swap
from lightning_rl.config.files import dump_yaml
from lightning_rl.core.algorithm import Algorithm
from lightning_rl.core.callback import RunCallback
from lightning_rl.core.clock import Clock
from lightning_rl.core.run import Run, run_of
from lightning_rl.errors import CheckpointError, ConfigError
from lightning_rl.runs.credentials import hide
from lightning_rl.runs.folder import RunFolder, read_record, write_json, write_text
from lightning_rl.runs.journal import Journal, read_entries, rewind
from lightning_rl.runs.request import adopt, load_request, new_token
from lightning_rl.runs.sharing import delete, move_over
from lightning_rl.runs.summary import summarize_run


class FolderLogger(DummyLogger):
    """Stands among the trainer's loggers, so that whatever is logged to them reaches the run folder."""

    def __init__(self, trainer: Trainer, write: Callable[[Mapping[str, float], int | None], None]) -> None:
        super().__init__()
        self._write, self._folder = write, trainer.default_root_dir
        self._version = trainer.logger.version if trainer.logger else ""  # Bars show each distinct one.

    @property
    def version(self) -> Any:
        return self._version

    @property
    def save_dir(self) -> str:
        return self._folder

    def log_metrics(self, metrics: Mapping[str, SupportsFloat], step: int | None = None) -> None:
        self._write({name: float(value) for name, value in metrics.items()}, step)


class RunRecord(RunCallback):
    """Writes `config.yaml`, `metrics.jsonl` and `summary.json` to the run folder, from rank 0.

    It also locks the folder against other runs.
    """

    def __init__(self) -> None:
        self._journal: Journal | None = None
        self._lock: BaseFileLock | None = None
        self._undo = contextlib.ExitStack()

    def join(self, run: Run) -> None:
        self.folder = RunFolder(run.path)
        #: What the checkpoint that the run resumes from says of its record.
        self._saved: dict[str, Any] = {}
        #: This attempt's `request.json`, if the folder has one.
        self._request: dict[str, Any] = {}
        if run.keeps_files:  # Not before `ready`, as ModelCheckpoint would choose its folder by the logger.
            run.ready.subscribe(partial(self._add_logger, run.algorithm))

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self._lock = self.folder.lock() if trainer.is_global_zero and run_of(trainer).keeps_files else None

    def _add_logger(self, algorithm: Algorithm) -> None:
        trainer = algorithm.trainer
        logger = FolderLogger(trainer, partial(self._write, algorithm))
        swap(self._undo, trainer, "loggers", [*trainer.loggers, logger])

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._lock is None:
            return
        self._resumed = trainer.ckpt_path is not None
        if not self._resumed and any(entry["step"] for entry, _ in read_entries(self.folder.metrics)):
            raise ConfigError(
                f"{self.folder.path} holds a run, and this one is not resuming from {self.folder.last}. "
                "Choose another --run_dir (from Python, default_root_dir; or resume with ckpt_path='last')."
            )

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._lock is not None:
            self._open(run_of(trainer).algorithm)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        # Not in `state_dict`, whose key would differ between this class and its subclasses.
        if self._journal is not None:
            with self._writing():
                checkpoint["record"] = {"journal": self._journal.mark(), "uid": self._request.get("uid")}

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._saved = checkpoint.get("record", {}) | {"config": checkpoint.get("config")}

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise CheckpointError(f"Cannot write in {self.folder.path}: {error.strerror}.") from error

    def _config_changed(self, algorithm: Algorithm) -> bool:
        path = self.folder.config
        return not path.exists() or path.read_bytes() != dump_yaml(algorithm.describe_run()).encode()

    def _open(self, algorithm: Algorithm) -> Journal:
        """Only once every check has passed, so that a refused command leaves the folder as it was."""
        if self._journal is not None:
            return self._journal
        folder = self.folder
        stale = [folder.summary, folder.error]
        with self._writing():
            if not self._resumed and self._config_changed(algorithm):
                if folder.metrics.exists():  # Another run's, which ended before its first step.
                    stale += [folder.metrics, folder.tracking, folder.delivered]
                elif folder.config.exists():  # The user's own.
                    move_over(folder.config, folder.config.with_suffix(".original.yaml"))
            self._discard(algorithm.clock)
            for path in stale:
                delete(path)
            self._journal = Journal(folder.metrics)
            write_text(folder.config, dump_yaml(algorithm.describe_run()))
            self._begin_attempt(algorithm)
            self.on_open(algorithm)
        return self._journal

    def _discard(self, clock: Clock) -> None:
        """Take out of the journal what an earlier process logged after the state that we start from."""
        summary = self.folder.read_summary()
        # One that ended in order at this very state has lost nothing, even if it logged after its last save.
        ended_here = (summary.get("step"), summary.get("updates")) == (clock.step, clock.updates)
        if not self._resumed:
            rewind(self.folder.metrics, None, -1)
        elif not ended_here or summary.get("status") == "failed":
            rewind(self.folder.metrics, self._saved.get("journal"), clock.step)

    def _begin_attempt(self, algorithm: Algorithm) -> None:
        """After the journal is cut and before it grows, which an earlier process's uploader relies on."""
        folder, step = self.folder, algorithm.clock.step
        request = load_request(folder, self._saved.get("config"), self._saved.get("uid"))
        self._request = self.update_request(algorithm, request and adopt(folder, request))
        if self._request:
            self._request["attempt"] = new_token()
            if step and not folder.metrics.stat().st_size:  # Only MLflow may still have the earlier points.
                self._request["journal_after"] = step
            write_json(folder.tracking, self._request)

    def update_request(self, algorithm: Algorithm, request: dict[str, Any]) -> dict[str, Any]:
        """For subclasses: what MLflow should say of the run. Empty if the folder has no request."""
        return request

    def on_open(self, algorithm: Algorithm) -> None:
        """For subclasses: the folder is about to get metrics."""

    def on_close(self) -> None:
        """For subclasses: the summary is written."""

    def _write(self, algorithm: Algorithm, metrics: Mapping[str, float], step: int | None) -> None:
        if self._lock is not None:
            step = algorithm.clock.step if step is None else int(step)
            with self._writing():
                self._open(algorithm).write(metrics, step, algorithm.clock.seconds)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        run = run_of(trainer)
        self._undo.close()
        if self._lock is None:
            return
        status = run.clock.status
        # A run that was already over trains nothing, but a kill or a new option can leave its record behind.
        if self.folder.read_summary().get("status") != status or self._config_changed(run.algorithm):
            self._open(run.algorithm)
        with self._writing():
            self._close(run.algorithm, status)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        failed = isinstance(exception, Exception)
        self._undo.close()
        with contextlib.suppress(OSError):  # A full disk must not hide the first error.
            if failed and self._journal is not None:
                text = "".join(traceback.format_exception(exception))
                write_text(self.folder.error, hide(text, run_of(trainer).tracking_uri))
        with contextlib.suppress(OSError):
            self._close(cast(Algorithm, pl_module), "failed" if failed else "interrupted")

    def _close(self, algorithm: Algorithm, status: str) -> None:
        journal, lock, self._journal, self._lock = self._journal, self._lock, None, None
        with contextlib.ExitStack() as cleanup:
            if lock is not None:
                cleanup.callback(lock.release)
            if journal is not None:
                cleanup.callback(self.on_close)
                journal.close()
                run_id, run = read_record(self.folder.delivered).get("run_id"), run_of(algorithm.trainer)
                write_json(self.folder.summary, summarize_run(run.clock, status, run.best, run_id))
