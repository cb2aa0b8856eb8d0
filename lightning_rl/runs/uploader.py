"""The trainer's handle on the process that delivers its folder to MLflow."""

import contextlib
import os
from collections.abc import Iterator

from lightning_rl.backend.processes import Child
from lightning_rl.runs.delivery import serve
from lightning_rl.runs.folder import RunFolder

ENVIRONMENT = {"MLFLOW_DISABLE_TELEMETRY": "true", "OPENBLAS_NUM_THREADS": "1"}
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


def start_uploader(folder: RunFolder, uri: str, patience: float) -> Child:
    """It follows `folder`, also through a Ctrl-C or our death. `patience` limits its `finish`."""
    uploader = _spare.pop() if _spare else _start()
    uploader.send((folder.path.resolve(), uri, patience))
    return uploader
