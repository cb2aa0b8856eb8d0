"""The trainer's handle on the process that delivers its folder to MLflow."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import ClassVar

from lightning_rl.runs.folder import RunFolder

ENVIRONMENT = {"MLFLOW_DISABLE_TELEMETRY": "true", "OPENBLAS_NUM_THREADS": "1"}


class Uploader:
    """Runs `lightning_rl.runs.delivery`. The process ends by itself when ours does, however that happens."""

    _spare: ClassVar["Uploader | None"] = None

    def __init__(self) -> None:
        root = str(Path(__file__).resolve().parents[2])
        code = f"import sys; sys.path.append({root!r}); from lightning_rl.runs.delivery import serve; serve()"
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", code],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=self._errors,
            env=ENVIRONMENT | dict(os.environ),
            start_new_session=True,  # Out of reach of Ctrl-C, so it can deliver the interrupted run.
        )

    @classmethod
    def warm_up(cls) -> None:
        """Start a process ahead of need, so that its imports overlap ours."""
        cls._spare = cls._spare or cls()

    @classmethod
    def dismiss_spare(cls) -> None:
        spare, cls._spare = cls._spare, None
        if spare is not None:
            spare._process.kill()
            spare.finish()

    @classmethod
    def dispatch(cls, folder: RunFolder, uri: str, patience: float) -> "Uploader":
        """Follow `folder`. After `finish`, the process gives up in `patience` seconds."""
        uploader, cls._spare = cls._spare or cls(), None
        assert uploader._process.stdin is not None
        job = {"folder": str(folder.path.resolve()), "uri": uri, "patience": patience}
        with contextlib.suppress(BrokenPipeError):  # `finish` says why it died.
            os.write(uploader._process.stdin.fileno(), json.dumps(job).encode() + b"\n")
        return uploader

    def finish(self) -> str | None:
        """Wait for the last delivery. Returns why it failed, or None."""
        assert self._process.stdin is not None
        with self._errors:
            # A byte as well as closing, since a forked child of ours may hold the pipe open.
            with contextlib.suppress(BrokenPipeError):
                os.write(self._process.stdin.fileno(), b"\n")
            self._process.stdin.close()
            if self._process.wait() == 0:
                return None
            self._errors.seek(0)
            lines = self._errors.read().decode(errors="replace").strip().splitlines()
        return lines[-1] if lines else "the delivery process was killed"
