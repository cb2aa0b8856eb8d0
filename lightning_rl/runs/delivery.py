"""Copies a run folder into MLflow.

Training only appends to its folder. This module runs beside it as a process of its own, so neither MLflow's
import, its hold on the interpreter lock nor a dead server can slow training, and what was not delivered is
still there to deliver later. Every call can be repeated: MLflow ignores a point that it already has.
"""

import contextlib
import importlib
import itertools
import os
import sys
import threading
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock

from lightning_rl.backend.processes import await_parent
from lightning_rl.imports import lasting_imports
from lightning_rl.runs import overview, store
from lightning_rl.runs.folder import RunFolder, read_json, write_json
from lightning_rl.runs.journal import read_curve, read_entries
from lightning_rl.runs.pyfunc import log_policy
from lightning_rl.runs.system_metrics import SystemMetrics

if TYPE_CHECKING:
    from mlflow.entities import Run

POLL_SECONDS = 2.0
ENTRIES_PER_WRITE = 200
UID_TAG, NOTE_TAG, USER_TAG = "lightning_rl.uid", "mlflow.note.content", "mlflow.user"
MLFLOW_STATUS = {"solved": "FINISHED", "finished": "FINISHED", "interrupted": "KILLED", "failed": "FAILED"}


class Delivery:
    """Finds or creates the folder's MLflow run, and brings it up to date."""

    def __init__(self, folder: RunFolder, uri: str) -> None:
        self.folder = folder
        self.client = store.open_client(uri)
        self.request = read_json(folder.tracking)
        self.state = read_json(folder.delivered)
        run = self._run = self._find_run()
        self.run_id: str = run.info.run_id
        if self.state.get("run_id") != self.run_id:
            self.state = {"run_id": self.run_id, "offset": 0, "files": {}}
        self.state["experiment_id"] = run.info.experiment_id
        write_json(folder.delivered, self.state)
        store.annotate(self.client, self.run_id, self.request["params"], self.request["tags"])
        self.client.update_run(self.run_id, status="RUNNING", name=self.request["run_name"])
        self._describe({})
        if dataset := self.request.get("dataset"):
            store.log_dataset(self.client, self.run_id, dataset)

    def _describe(self, summary: dict[str, Any]) -> None:
        """Unless its user has written a description."""
        present = self.client.get_run(self.run_id).data.tags.get(NOTE_TAG)
        if present and present not in self.state.get("descriptions", ()):
            return
        if name := overview.headline(summary):
            curve = overview.draw_curve(name, read_curve(self.folder.metrics, name))
            self.client.log_text(self.run_id, curve, overview.CURVE)
        text = overview.describe(self.request, summary, self.run_id)
        self.state["descriptions"] = [present, text]  # Both, since a kill can come before the next line.
        write_json(self.folder.delivered, self.state)
        self.client.set_tag(self.run_id, NOTE_TAG, text)

    def _log_policy(self, summary: dict[str, Any]) -> None:
        from mlflow.exceptions import MlflowException

        best = summary.get("best") if self.folder.best.exists() else None
        path, about = (
            (self.folder.best, best) if best else (self.folder.policy, {"step": summary.get("step")})
        )
        if (
            summary.get("status") in ("solved", "finished")
            and path.exists()
            and self.state.get("model") != about
        ):
            with contextlib.suppress(MlflowException):  # A server before MLflow 3. It has the file already.
                log_policy(self.client, self._run, path, about)
                self.state["model"] = about
                write_json(self.folder.delivered, self.state)

    def log_system(self, metrics: dict[str, float]) -> None:
        """Against the seconds since the run began."""
        step = int(time.time() - self.request["start_time"])
        self.client.log_batch(self.run_id, store.points(metrics, step), synchronous=True)

    def _find_run(self) -> "Run":
        from mlflow.exceptions import MlflowException

        if run_id := self.state.get("run_id"):
            with contextlib.suppress(MlflowException):  # Another store; a dead one fails again below.
                run = self.client.get_run(run_id)
                if run.info.lifecycle_stage == "active":
                    return run
        experiment = store.experiment_id(self.client, self.request["experiment"])
        # By tag, since a kill can come between creating the run and noting its id.
        found = self.client.search_runs([experiment], f"tags.`{UID_TAG}` = '{self.request['uid']}'")
        if found:
            return found[0]
        return self.client.create_run(
            experiment,
            start_time=int(self.request["start_time"] * 1000),
            # The run's own `user_id` can only be set now.
            tags={UID_TAG: self.request["uid"], USER_TAG: self.request["tags"].get(USER_TAG, "unknown")},
            run_name=self.request["run_name"],
        )

    def push(self) -> None:
        """Send the points and artifacts that are new."""
        entries = read_entries(self.folder.metrics, self.state["offset"])
        while chunk := list(itertools.islice(entries, ENTRIES_PER_WRITE)):
            points = [x for e, _ in chunk for x in store.points(e["metrics"], e["step"], e["time"])]
            self.client.log_batch(self.run_id, metrics=points, synchronous=True)
            self.state["offset"] = chunk[-1][1]
            write_json(self.folder.delivered, self.state)
        self._upload(self.folder.config, self.folder.path)
        for path in sorted(self.folder.artifacts.rglob("[!.]*")):
            self._upload(path, self.folder.artifacts)

    def _upload(self, path: Path, root: Path) -> None:
        if not path.is_file():
            return
        name, stat = path.relative_to(root), path.stat()
        stamp = [stat.st_mtime_ns, stat.st_size]
        if self.state["files"].get(name.as_posix()) != stamp:
            parent = name.parent.as_posix()
            self.client.log_artifact(self.run_id, str(path), None if parent == "." else parent)
            self.state["files"][name.as_posix()] = stamp
            write_json(self.folder.delivered, self.state)

    def finish(self) -> None:
        """Send the rest and close the run. With no summary, its process was killed."""
        self.push()
        summary = self.folder.read_summary()
        if summary and summary["mlflow_run_id"] != self.run_id:
            write_json(self.folder.summary, summary | {"mlflow_run_id": self.run_id})
        for path in (self.folder.summary, self.folder.best, self.folder.error):
            self._upload(path, self.folder.path)
        self._describe(summary)
        self._log_policy(summary)
        status = summary.get("status", "interrupted")
        self.client.set_tag(self.run_id, "status", status)
        self.client.set_terminated(self.run_id, MLFLOW_STATUS[status])


def delivery_lock(folder: RunFolder) -> FileLock:
    """One deliverer at a time: a killed run's may still be finishing when the run resumes."""
    return FileLock(folder.delivered.with_suffix(".lock"))


def deliver(folder: RunFolder, uri: str) -> str:
    """Bring MLflow up to date with a run that has stopped, and return the MLflow run's id."""
    with delivery_lock(folder), store.impatient():
        delivery = Delivery(folder, uri)
        delivery.finish()
    return delivery.run_id


def follow(pipe: Connection, folder: RunFolder, uri: str, patience: float) -> None:
    """Deliver until the trainer is done or dies; then finish."""
    ended = threading.Event()

    def watch() -> None:
        await_parent(pipe)
        ended.set()
        threading.Event().wait(patience)
        print(f"no answer within {patience:g} s", file=sys.stderr, flush=True)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
    delivery, pause, system = None, POLL_SECONDS, SystemMetrics()
    with delivery_lock(folder), store.impatient():
        while not ended.is_set():
            try:
                delivery = delivery or Delivery(folder, uri)
                delivery.push()
                if system.due:
                    delivery.log_system(system.sample())
                pause = POLL_SECONDS
            except Exception:  # Whatever the fault, the points are kept; the last try below reports it.
                delivery, pause = None, min(2 * pause, 60)
            ended.wait(pause)
        delivery = Delivery(folder, uri)  # Found anew, since the run may just have been deleted.
        delivery.log_system(system.sample())
        delivery.finish()


def serve(pipe: Connection) -> None:
    """The uploader's process. It imports MLflow while the trainer imports torch, then learns its job."""
    if hasattr(os, "nice"):
        os.nice(5)
    with lasting_imports():
        for module in ("mlflow", "mlflow.store.tracking.sqlalchemy_store"):
            importlib.import_module(module)
    try:
        path, uri, patience = pipe.recv()
    except (EOFError, OSError):  # The trainer died first.
        os._exit(0)
    try:
        follow(pipe, RunFolder(path), uri, patience)
    except Exception as error:
        sys.exit(store.describe_error(error))
    os._exit(0)  # The trainer is waiting, and MLflow's exit hooks take half a second.
