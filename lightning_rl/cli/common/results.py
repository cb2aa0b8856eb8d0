"""Where a command's result goes: beside the run that it is about, and into MLflow. No torch here."""

import argparse
import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_rl.cli.common.options import add_mlflow_options, mlflow_settings
from lightning_rl.cli.common.parser import Parser
from lightning_rl.errors import notices
from lightning_rl.runs import store
from lightning_rl.runs.delivery import Incomplete, deliver
from lightning_rl.runs.folder import RunFolder, read_record, write_bytes
from lightning_rl.runs.link import own_run_id

if TYPE_CHECKING:
    from mlflow import MlflowClient


def add_result_options(parser: Parser) -> None:
    parser.add_argument(
        "--json",
        action="store_true",
        help="print only the result, as JSON. What the environment prints goes to standard error",
    )
    add_mlflow_options(parser)


@contextlib.contextmanager
def chatter_to_stderr() -> Iterator[None]:
    """Keep standard output for the result. Simulators also print from C and from worker processes."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


class Results:
    """Joins the training run that `run` names. With none, as for a stray checkpoint, makes a run `name`."""

    def __init__(self, options: argparse.Namespace, name: str, run: str | None = None) -> None:
        self.name = name
        self.folder: RunFolder | None = None
        self._run_id: str | None = None
        if run is not None:
            path = Path(run).expanduser()
            if not path.exists():
                self._run_id = run
            elif path.is_dir():
                self.folder = RunFolder(path)
            elif (
                around := RunFolder(path.resolve().parent.parent)
            ).config.is_file() or around.metrics.is_file():
                self.folder = around
        self._tracked = self.folder is not None and self.folder.tracking.is_file()
        settings = mlflow_settings(options, self.folder)
        self.enabled, self.uri = settings["enabled"], settings["tracking_uri"]
        self.experiment = settings["experiment"]

    @contextlib.contextmanager
    def connect(self) -> Iterator[tuple["MlflowClient", str]]:
        """A client and the id of the run to log to. Raises if the store cannot be reached."""
        with store.impatient(), chatter_to_stderr():
            client = store.open_client(self.uri)
            yield client, self._find_run(client)

    def _find_run(self, client: "MlflowClient") -> str:
        if self._run_id is None and self.folder is not None and self._tracked:
            self._run_id = self._training_run(client, self.folder)
        elif self._run_id is None:
            experiment = store.experiment_id(client, self.experiment)
            tags = {store.ROLE_TAG: self.name.split()[0]}
            self._run_id = client.create_run(experiment, tags=tags, run_name=self.name).info.run_id
            client.set_terminated(self._run_id)
        assert self._run_id is not None
        return self._run_id

    def _training_run(self, client: "MlflowClient", folder: RunFolder) -> str:
        # Delivering closes the run, so it is only for a folder that has none here: ours may be training.
        if run_id := own_run_id(client, folder):
            return run_id
        lock = folder.lock()
        try:
            return deliver(folder, self.uri)
        except Incomplete as error:
            notices.warning(f"MLflow did not get all of {folder.path}: {error}")
            return read_record(folder.delivered)["run_id"]
        finally:
            lock.release()

    def publish(
        self,
        files: Mapping[str, bytes],
        metrics: Mapping[str, float] | None = None,
        step: int = 0,
        params: Mapping[str, Any] | None = None,
    ) -> None:
        """Keep `files` under these artifact paths, and log the rest. Trouble costs only a notice."""
        later = ""
        if self.folder is not None:
            try:
                for name, content in files.items():
                    write_bytes(self.folder.artifacts / name, content)
                later = f" Deliver its files later with: lightning-rl sync {self.folder.path}" * self._tracked
            except OSError as error:
                notices.warning(f"Cannot keep the result in {self.folder.artifacts}: {error.strerror}.")
        if not self.enabled:
            return
        try:
            with self.connect() as (client, run_id):
                client.log_batch(run_id, store.points(metrics or {}, step), synchronous=True)
                store.annotate(client, run_id, params or {}, {})
                _log_files(client, run_id, files)
        except Exception as error:
            where, reason = store.public(self.uri), store.describe_error(error, self.uri)
            notices.warning(f"MLflow at {where} did not get the result ({reason}).{later}")


def _log_files(client: "MlflowClient", run_id: str, files: Mapping[str, bytes]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        for name, content in files.items():
            Path(scratch, name).parent.mkdir(parents=True, exist_ok=True)
            Path(scratch, name).write_bytes(content)
        client.log_artifacts(run_id, scratch)
