"""The process that delivers a folder to MLflow while it trains, and the trainer's handle on it."""

import contextlib
import importlib
import os
import sys
import threading
from collections.abc import Iterator
from multiprocessing.connection import Connection

from lightning_rl.backend.processes import Child, await_parent
from lightning_rl.imports import lasting_imports, without_modules
from lightning_rl.runs import store
from lightning_rl.runs.delivery import Delivery, Superseded, check_attempt, delivery_lock
from lightning_rl.runs.folder import RunFolder
from lightning_rl.runs.system_metrics import SystemMetrics

POLL_SECONDS = 2.0
ENVIRONMENT = {"MLFLOW_DISABLE_TELEMETRY": "true", "OPENBLAS_NUM_THREADS": "1"}
#: MLflow tracks without these, as `mlflow-skinny` does. Importing them would add 90 MiB.
FOR_MODELS = ("numpy", "pandas", "pyarrow", "scipy")
_spare: list[Child] = []


def _start() -> Child:
    return Child("service", serve, environment=ENVIRONMENT | dict(os.environ))


@contextlib.contextmanager
def spare_uploader(wanted: bool) -> Iterator[None]:
    """Start the process ahead of need, so that its imports overlap ours."""
    _spare.extend([_start()] if wanted else [])
    try:
        yield
    finally:
        dismiss_spare()


def dismiss_spare() -> None:
    while _spare:
        _spare[-1].kill()
        _spare.pop().finish()


def start_uploader(folder: RunFolder, uri: str, patience: float, attempt: str) -> Child:
    """It follows `folder`, also through a Ctrl-C or our death. `patience` limits its `finish`."""
    uploader = _spare.pop() if _spare else _start()
    uploader.send((folder.path.resolve(), uri, patience, attempt))
    return uploader


# The rest runs in that process.


def follow(pipe: Connection, folder: RunFolder, uri: str, patience: float, attempt: str) -> None:
    """Deliver until the trainer is done or dies; then finish."""
    ended = threading.Event()

    def watch() -> None:
        await_parent(pipe)
        ended.set()
        threading.Event().wait(patience)
        print(f"it took over {patience:g} s, the limit of --mlflow.wait_seconds", file=sys.stderr, flush=True)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
    delivery, pause, system = None, POLL_SECONDS, SystemMetrics()
    with delivery_lock(folder), store.impatient():
        while not ended.is_set():
            try:
                check_attempt(folder, attempt)
                delivery = delivery or Delivery(folder, uri)
                delivery.push()
                if system.due:
                    delivery.log_system(system.sample())
                pause = POLL_SECONDS
            except Superseded:
                raise
            except Exception:  # Whatever the fault, the points are kept; the last try below reports it.
                delivery, pause = None, min(2 * pause, 60)
            ended.wait(pause)
        check_attempt(folder, attempt)
        delivery = Delivery(folder, uri)  # Found anew, since the run may just have been deleted.
        delivery.log_system(system.sample())
        delivery.finish()


def serve(pipe: Connection) -> None:
    """The uploader's process. It imports MLflow while the trainer imports torch, then learns its job."""
    if hasattr(os, "nice"):
        os.nice(5)
    with lasting_imports(), without_modules(*FOR_MODELS):
        for module in ("mlflow", "mlflow.store.tracking.sqlalchemy_store"):
            importlib.import_module(module)
    try:
        path, uri, patience, attempt = pipe.recv()
    except (EOFError, OSError):  # The trainer died first.
        os._exit(0)
    try:
        follow(pipe, RunFolder(path), uri, patience, attempt)
    except Exception as error:
        sys.exit(store.describe_error(error, uri))
    os._exit(0)  # The trainer is waiting, and MLflow's exit hooks take half a second.
