"""Logging to MLflow."""

import contextlib
import getpass
import importlib.metadata
import os
import platform
import subprocess
import sys
from typing import Any

from lightning_rl.backend.processes import Child
from lightning_rl.callbacks.record import RunRecord
from lightning_rl.config.files import flatten
from lightning_rl.config.schema import Positive
from lightning_rl.core.algorithm import Algorithm
from lightning_rl.core.run import Run, run_of
from lightning_rl.errors import ConfigError, notices
from lightning_rl.runs import store
from lightning_rl.runs.request import new_request, params_from
from lightning_rl.runs.uploader import start_uploader
from lightning_rl.version import __version__

LIBRARIES = ("torch", "lightning", "torchrl", "gymnasium", "mlflow", "numpy")


class MLflowTracking(RunRecord):
    """Writes the run folder's config, metrics and summary, and copies them to MLflow from another process.

    Args:
        experiment: The name of the MLflow experiment.
        tracking_uri: The MLflow store: a server's address or a database URI, but not a plain path. A SQLite
            store keeps artifacts in `mlruns/artifacts/` beside it. Default: `MLFLOW_TRACKING_URI`, else the
            store that the run has logged to, else `sqlite:///mlflow.db`.
        run_name: The run's name in MLflow. Default: the run folder's name.
        tags: Tags for the run, as a mapping. On the command line, `--mlflow.tags.KEY VALUE` sets one.
            Default: none.
        wait_seconds: The number of seconds that a run waits at its end for MLflow to receive everything.
            Default: 20 for a server, 300 for SQLite.
        enabled: If false, only the run folder is written. The `sync` command can send it to MLflow later.
    """

    def __init__(
        self,
        experiment: str = store.DEFAULT_EXPERIMENT,
        tracking_uri: str | None = None,
        run_name: str | None = None,
        tags: dict[str, Any] | None = None,
        wait_seconds: Positive | None = None,
        enabled: bool = True,
    ) -> None:
        super().__init__()
        self.take_options(MLflowTracking, "mlflow", locals())
        if not experiment.strip():
            raise ConfigError("--mlflow.experiment needs a name.")
        self.tracking_uri = tracking_uri
        self.described["mlflow"]["tracking_uri"] = tracking_uri and store.public(tracking_uri)
        self.uri = store.resolve_uri(tracking_uri) if enabled or tracking_uri else store.DEFAULT_URI
        self.experiment, self.run_name, self.tags = experiment, run_name, tags or {}
        self.wait_seconds, self.enabled = wait_seconds, enabled
        #: Whether MLflow holds everything that the last `fit` logged.
        self.delivered = False
        #: What was typed to start the run. A script's own arguments may hold secrets, and are left out.
        self.command: str | None = None
        self._uploader: Child | None = None

    def join(self, run: Run) -> None:
        super().join(run)
        run.tracking_uri = self.tracking_uri

    def update_request(self, algorithm: Algorithm, request: dict[str, Any]) -> dict[str, Any]:
        config, clock = algorithm.describe_run(), algorithm.clock
        request = request or new_request(self.folder, config)
        if self.enabled or self.tracking_uri:
            self.uri = store.resolve_uri(self.tracking_uri, request)
        else:  # MLFLOW_TRACKING_URI is none of this run's business, and may be unusable.
            self.uri = store.earlier_uri(request) or self.uri
        options, command = flatten(config), request.get("command") or self.command
        if clock.step == clock.updates == 0 and options != request.get("current"):
            request, command = request | {"params": {}}, self.command  # Nothing is left of the earlier ones.
        tags = _provenance() | {"run_dir": request["home"]} | ({"command": command} if command else {})
        return request | {
            "uri": store.public(self.uri),
            "experiment": self.experiment,
            "run_name": self.run_name or request["run_name"],
            "command": command,
            "dataset": run_of(algorithm.trainer).data.dataset(),
            "params": params_from(clock.step, request["params"], options),
            "current": options,
            "tags": tags | self.tags,
        }

    def on_open(self, algorithm: Algorithm) -> None:
        self.delivered = False
        if self.enabled:
            patience = self.wait_seconds or (300 if store.database_path(self.uri) else 20)
            self._uploader = start_uploader(self.folder, self.uri, patience, self._request["attempt"])

    def on_close(self) -> None:
        uploader, self._uploader = self._uploader, None
        if uploader is None:
            return
        problem = uploader.finish()
        self.delivered = problem is None
        if problem:
            notices.warning(
                f"MLflow at {store.public(self.uri)} did not get everything ({problem}). It is all in the "
                f"run folder; deliver it later with: lightning-rl sync {self.folder.path}"
            )


def _provenance() -> dict[str, str]:
    tags = {"version.lightning_rl": __version__, "version.python": platform.python_version()}
    tags |= {f"version.{name}": importlib.metadata.version(name) for name in LIBRARIES}
    script = sys.argv[0] if sys.argv[0] not in ("", "-", "-c") else "python"
    tags |= {"mlflow.source.type": "LOCAL", "mlflow.source.name": script.removesuffix(f"{os.sep}__main__.py")}
    with contextlib.suppress(OSError, KeyError):  # A container's user may have no name.
        tags["mlflow.user"] = getpass.getuser()
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        commit = subprocess.run(command, capture_output=True, text=True, check=True, timeout=5).stdout.strip()
        tags["mlflow.source.git.commit"] = commit.removesuffix("-dirty")
        tags["git.dirty"] = str(commit.endswith("-dirty"))
    return tags
