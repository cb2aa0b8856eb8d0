"""The files of a run folder, and how they are written safely."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import yaml
from filelock import FileLock, Timeout

from lightning_rl.config.files import RUN_CONFIG
from lightning_rl.config.scalars import unescape
from lightning_rl.errors import CheckpointError, ConfigError, notice_once
from lightning_rl.runs.sharing import move_over
from lightning_rl.version import FORMAT_VERSION

#: The folder beside a checkpoint that holds its segments.
SEGMENTS = "replay"
LOCK = ".lock"


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Write a sibling and rename it, so that a kill or a full disk leaves the previous file whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        move_over(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def sync_folder(path: Path) -> None:
    """Make the renames in a folder outlast a power cut, where its file system can be asked to."""
    with suppress(OSError):
        handle = os.open(path, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)


def write_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_json(path: Path, data: object) -> None:
    write_text(path, json.dumps(data, indent=2) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """The file's content; empty if there is no file."""
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except ValueError as error:
        raise CheckpointError(f"{path} is damaged: {error}.") from error
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} was not written by lightning_rl.")
    return content


def read_record(path: Path) -> dict[str, Any]:
    """For a file that can be rebuilt: a damaged one costs a notice, and counts as missing."""
    try:
        return read_json(path)
    except CheckpointError:
        notice_once(f"{path} is damaged, so the run's other files stand in for it.")
        return {}


def is_elsewhere(home: str, path: Path) -> bool:
    """Whether there is a folder at `home`, and it is not `path` by another name."""
    return os.path.isdir(home) and not os.path.samefile(home, path)


def check_format(version: object, path: Path) -> None:
    if not isinstance(version, int):
        raise CheckpointError(f"{path} was not written by lightning_rl.")
    if version > FORMAT_VERSION:
        raise CheckpointError(
            f"{path} has format {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade lightning_rl."
        )


def claim(path: Path, option: str) -> FileLock:
    """Keep other processes out of a folder. The system drops the claim when ours dies, however it dies."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(path.resolve() / LOCK, timeout=0, is_singleton=True)
        lock.acquire()
    except Timeout:
        raise ConfigError(
            f"Another process is training in {path}. Stop it, or choose another {option}."
        ) from None
    except OSError as error:
        raise ConfigError(f"Cannot use {path} as {option}: {error.strerror}.") from error
    return lock


class RunFolder:
    """Paths inside one run's folder. None is stored absolute, so a folder can be moved."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.config = self.path / RUN_CONFIG
        self.summary = self.path / "summary.json"
        self.metrics = self.path / "metrics.jsonl"
        self.error = self.path / "error.txt"
        self.claim = self.path / LOCK
        self.last = self.path / "checkpoints" / "last.ckpt"
        #: A large replay's files, and the next `last.ckpt` while they are being written.
        self.segments = self.path / "checkpoints" / SEGMENTS
        self.staged = self.path / "checkpoints" / ".next.ckpt"
        self.best = self.path / "checkpoints" / "best.ckpt"
        #: The best as of `last.ckpt`, while `best.ckpt` is newer; and a best that a resume has taken back.
        self.saved_best = self.path / "checkpoints" / ".best.saved.ckpt"
        self.discarded_best = self.path / "checkpoints" / "discarded.ckpt"
        #: Everything in here is copied to MLflow.
        self.artifacts = self.path / "artifacts"
        self.policy = self.artifacts / "policy.ckpt"
        #: What the trainer wants in MLflow, and how much of it has arrived.
        self.tracking = self.path / ".mlflow" / "request.json"
        self.delivered = self.path / ".mlflow" / "delivered.json"

    def read_config(self) -> dict[str, Any]:
        try:
            config = yaml.safe_load(self.config.read_bytes()) or {}
        except FileNotFoundError:
            return {}
        except yaml.YAMLError as error:
            raise CheckpointError(f"{self.config} is damaged: {' '.join(str(error).split())}.") from error
        if not isinstance(config, dict):
            raise CheckpointError(f"{self.config} is damaged: it holds no options.")
        return unescape(config)

    def read_summary(self) -> dict[str, Any]:
        """The summary; empty while the run is live, if it was killed, or if the file is damaged."""
        summary = read_record(self.summary)
        if summary:
            check_format(summary.get("format_version"), self.summary)
        return summary

    def lock(self) -> FileLock:
        return claim(self.path, "--run_dir")
