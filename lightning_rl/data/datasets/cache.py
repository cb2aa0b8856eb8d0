"""Folders that are built once, by one process, and are either whole or absent."""

import hashlib
import json
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock
from rich.console import Console
from rich.progress import Progress

from lightning_rl.errors import ConfigError

CACHE_VARIABLE = "LIGHTNING_RL_CACHE"


def cache_root() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "lightning_rl")
    return Path(os.environ.get(CACHE_VARIABLE) or usual).expanduser()


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:16]


def build_once(target: Path, build: Callable[[Path], None]) -> bool:
    """Have `build` fill a sibling, and rename it. False if `target` exists, or another process made it."""
    if target.exists():
        return False
    partial = target.with_name(f".{target.name}.partial")
    # In the cache, since a lock file cannot safely be removed, and would litter a user's folder.
    lock = cache_root() / "locks" / digest(target.resolve())
    with _writing(cache_root()):
        lock.parent.mkdir(parents=True, exist_ok=True)
        held = FileLock(lock).acquire()
    with held, _writing(target):
        if target.exists():
            return False
        shutil.rmtree(partial, ignore_errors=True)  # What a killed process left.
        try:
            partial.mkdir(parents=True)
            build(partial)
            partial.rename(target)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    return True


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        advice = f" {CACHE_VARIABLE} moves the cache." if path.is_relative_to(cache_root()) else ""
        raise ConfigError(f"Cannot write {path}: {error.strerror or error}.{advice}") from error


def cached(kind: str, name: str, build: Callable[[Path], None]) -> Path:
    build_once(target := cache_root() / kind / name, build)
    return target


@contextmanager
def progress_bar(what: str, total: int) -> Iterator[Callable[[int], None]]:
    """Gives a function that advances it. Where there is no terminal, one line says what is going on."""
    if not (shown := sys.stderr.isatty()):
        print(f"{what}...", file=sys.stderr, flush=True)
    with Progress(console=Console(stderr=True), disable=not shown) as bar:
        task = bar.add_task(what, total=total)
        yield lambda done: bar.advance(task, done)
