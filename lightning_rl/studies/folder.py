"""The folder of a sweep or a search: its runs, and a manifest of what they are."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from lightning_rl.errors import CheckpointError, ConfigError
from lightning_rl.runs.folder import check_format, claim, is_elsewhere, read_json, write_json
from lightning_rl.runs.link import COPY_TAG
from lightning_rl.studies.configs import differences
from lightning_rl.studies.tracking import StudyRun
from lightning_rl.version import FORMAT_VERSION

MANIFEST = "study.json"


def read_manifest(path: Path) -> dict[str, Any]:
    """Empty if `path` is not a study's folder."""
    manifest = read_json(path / MANIFEST) if path.is_dir() else {}
    if manifest:
        check_format(manifest.get("format_version"), path / MANIFEST)
    return manifest


class StudyFolder:
    """Claims a folder for the command `kind` during a `with` block."""

    def __init__(self, path: Path, kind: str) -> None:
        self.path, self.kind, self._option = path, kind, f"--{kind}_dir"
        self.manifest: dict[str, Any] = {}

    def __enter__(self) -> "StudyFolder":
        foreign = os.path.isdir(self.path) and read_manifest(self.path).get("kind") != self.kind
        if foreign and any(self.path.glob("[!.]*")):
            raise ConfigError(
                f"{self.path} holds files that {self.kind} did not write. Choose another {self._option}."
            )
        self._lock = claim(self.path, self._option)
        self.manifest = read_manifest(self.path)
        return self

    def __exit__(self, *exception: object) -> None:
        self._lock.release()

    def refuse_changes(
        self, old: Mapping[str, Any], new: Mapping[str, Any], defaults: Mapping[str, Any]
    ) -> None:
        if changes := differences(old, new, defaults):
            raise ConfigError(
                f"{self.path} holds runs with other options: {'; '.join(changes)}. "
                f"Undo that, or choose another {self._option}."
            )

    @contextlib.contextmanager
    def tracked(self, settings: Mapping[str, Any]) -> Iterator[StudyRun]:
        """The study's MLflow run. A copy of the folder gets one of its own."""
        run_id, home, parent = self.manifest.get("mlflow_run_id"), self.manifest.get("home"), None
        with contextlib.suppress(CheckpointError, OSError):
            if (
                home
                and is_elsewhere(home, self.path)
                and read_manifest(Path(home)).get("mlflow_run_id") == run_id
            ):
                run_id, parent = None, run_id
        here = self.path.resolve()
        with StudyRun(settings, self.kind, here.name, run_id) as run:
            self.save(mlflow_run_id=run.id, home=run.id and str(here))
            run.annotate({}, {f"{self.kind}_dir": str(here)} | ({COPY_TAG: parent} if parent else {}))
            yield run

    def save(self, **entries: object) -> None:
        self.manifest |= {"format_version": FORMAT_VERSION, "kind": self.kind} | entries
        write_json(self.path / MANIFEST, self.manifest)
