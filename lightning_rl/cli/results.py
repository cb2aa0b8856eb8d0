"""Where a command's result goes: beside the run that it is about, and into MLflow. No torch here."""

import argparse
import contextlib
import math
import os
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_rl.errors import ConfigError, notices
from lightning_rl.runs import store
from lightning_rl.runs.delivery import MAX_PARAM_LENGTH, deliver
from lightning_rl.runs.folder import RunFolder, read_json, replacing

if TYPE_CHECKING:
    from mlflow import MlflowClient


def add_result_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the result")
    add = group.add_argument
    add("--json", action="store_true", help="print it as JSON, and nothing else on standard output")
    add("--mlflow.enabled", dest="enabled", type=str.lower, choices=("true", "false"), help="log it")
    add(
        "--mlflow.tracking_uri",
        dest="uri",
        metavar="URI",
        help="default: MLFLOW_TRACKING_URI, else the run's own store, else ./mlflow.db",
    )
    add(
        "--mlflow.experiment",
        dest="experiment",
        metavar="NAME",
        default=store.DEFAULT_EXPERIMENT,
        help="for a result that has no training run to join",
    )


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
        if not options.experiment.strip():
            raise ConfigError("--mlflow.experiment needs a name.")
        self.name, self.experiment = name, options.experiment
        self.folder: RunFolder | None = None
        self._run_id: str | None = None
        if run is not None:
            path = Path(run).expanduser()
            if not path.exists():
                self._run_id = run
            elif path.is_dir():
                self.folder = RunFolder(path)
            elif (around := RunFolder(path.resolve().parent.parent)).config.is_file():
                self.folder = around
        request = read_json(self.folder.tracking) if self.folder else {}
        self._tracked = bool(request)
        chosen = options.uri or os.environ.get("MLFLOW_TRACKING_URI")
        self.uri = store.resolve_uri(chosen or store.earlier_uri(request))
        # A run that was kept out of MLflow stays out, until `sync` or an option says otherwise.
        kept_out = self.folder is not None and not self.folder.delivered.exists() and not options.uri
        kept_out = kept_out and request.get("current", {}).get("mlflow.enabled") is False
        self.enabled = options.enabled == "true" if options.enabled else not kept_out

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
            tags = {"lightning_rl.command": self.name.split()[0]}
            self._run_id = client.create_run(experiment, tags=tags, run_name=self.name).info.run_id
            client.set_terminated(self._run_id)
        assert self._run_id is not None
        return self._run_id

    def _training_run(self, client: "MlflowClient", folder: RunFolder) -> str:
        from mlflow.exceptions import MlflowException

        # Delivering closes the run, so it is only for one that this store lacks: ours may be training.
        if run_id := read_json(folder.delivered).get("run_id"):
            try:
                return client.get_run(run_id).info.run_id
            except MlflowException as error:
                if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                    raise
        lock = folder.lock()
        try:
            return deliver(folder, self.uri)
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
                    with replacing(self.folder.artifacts / name) as file:
                        file.write(content)
                later = f" Deliver its files later with: lightning-rl sync {self.folder.path}" * self._tracked
            except OSError as error:
                notices.warning(f"Cannot keep the result in {self.folder.artifacts}: {error.strerror}.")
        if not self.enabled:
            return
        try:
            with self.connect() as (client, run_id):
                _log_values(client, run_id, metrics or {}, step, params or {})
                _log_files(client, run_id, files)
        except Exception as error:
            where, reason = store.public(self.uri), store.describe_error(error)
            notices.warning(f"MLflow at {where} did not get the result ({reason}).{later}")


def _log_values(
    client: "MlflowClient", run_id: str, metrics: Mapping[str, float], step: int, params: Mapping[str, Any]
) -> None:
    from mlflow.entities import Metric, Param

    now = int(time.time() * 1000)
    client.log_batch(
        run_id,
        [Metric(store.safe_key(k), v, now, step) for k, v in metrics.items() if math.isfinite(v)],
        [Param(store.safe_key(k), str(v)[:MAX_PARAM_LENGTH]) for k, v in params.items()],
        synchronous=True,
    )


def _log_files(client: "MlflowClient", run_id: str, files: Mapping[str, bytes]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        for name, content in files.items():
            Path(scratch, name).parent.mkdir(parents=True, exist_ok=True)
            Path(scratch, name).write_bytes(content)
        client.log_artifacts(run_id, scratch)
