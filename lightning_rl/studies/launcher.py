"""Starting training runs in a pool, and saying how they go."""

from collections.abc import Callable, Hashable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from lightning_rl.errors import notices, show_score
from lightning_rl.runs.folder import RunFolder
from lightning_rl.runs.journal import read_entries
from lightning_rl.studies.pool import Ask, BasePool, Outcome

REPORT_SECONDS = 30.0
COMPLETE = ("solved", "finished")

#: Layers of `fit`'s options, each laid over the one before.
Recipe = list[dict[str, Any]]


class Resolved(NamedTuple):
    """A recipe with every option filled in, and each option's default under its flag's name."""

    config: dict[str, Any]
    defaults: dict[str, Any]


def is_complete(folder: RunFolder) -> bool:
    return folder.read_summary().get("status") in COMPLETE


def log_path(folder: RunFolder) -> Path:
    return folder.path / "output.txt"


class Launcher:
    """The command line supplies the two functions that need torch. Both run in the pool's processes.

    Args:
        pool: An open pool.
        check: `check(recipes, ask)` returns each named recipe `Resolved`, or raises a ConfigError.
        train: `train(recipe, threads, watched, ask)` fits one run. If `watched`, it asks with each
            evaluation's (step, budget, metrics), and stops on a true answer.
    """

    def __init__(self, pool: BasePool, check: Callable[..., Any], train: Callable[..., Any]) -> None:
        self.pool, self._check, self._train = pool, check, train
        self._folders: dict[Hashable, tuple[str, RunFolder]] = {}
        self._warned = False

    def resolve(self, recipes: Mapping[str, Recipe]) -> dict[str, Resolved]:
        """Check every option before anything trains, so that a typo gets one message."""
        resolved = self.pool.call(partial(self._check, dict(recipes)))
        warning = self.pool.make_room(max(config.get("threads") or 1 for config, _ in resolved.values()))
        if warning and not self._warned:
            self._warned = True
            notices.warning(warning)
        return resolved

    def start(
        self,
        key: Hashable,
        name: str,
        recipe: Recipe,
        folder: RunFolder,
        tags: Mapping[str, str],
        watch: Ask | None = None,
    ) -> None:
        """Train or resume in `folder`, with this job's share of the cores."""
        place = {"run_dir": str(folder.path), "mlflow": {"run_name": name, "tags": dict(tags)}}
        print(f"{name}: {'resuming' if folder.last.exists() else 'starting'}", flush=True)
        self._folders[key] = (name, folder)
        work = partial(self._train, [*recipe, place], self.pool.threads, watch is not None)
        self.pool.start(key, work, log_path(folder), watch)

    def next_ended(self) -> tuple[Any, Outcome]:
        while (ended := self.pool.wait(REPORT_SECONDS)) is None:
            for key in self.pool.running:
                name, folder = self._folders[key]
                print(f"{name}: {_progress(folder)}", flush=True)
        return ended


def _progress(folder: RunFolder) -> str:
    step, score = 0, None
    for entry, _ in read_entries(folder.metrics):
        step, score = entry["step"], entry["metrics"].get("eval/return", score)
    return f"at step {step:,}" + ("" if score is None else f", evaluation return {show_score(score)}")
