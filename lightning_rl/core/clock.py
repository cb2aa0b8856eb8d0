"""Where a run stands, and when periodic work is due."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning_rl.backend.ranks import ALONE, Ranks


class Clock:
    """The counters of a run. Lightning's `global_step` counts neither environment steps nor updates.

    Attributes:
        step: What the budget, intervals and curves count: `env_steps`, or with a data set, `updates`.
        env_steps: The number of environment steps so far, over all ranks.
        updates: The number of updates so far.
        budget: The `step` at which the run ends.
        progress: The fraction of the budget that is spent, from 0 to 1.
        ranks: The learner processes that share these counters.
    """

    def __init__(self, budget: int, ranks: Ranks = ALONE, offline: bool = False) -> None:
        self.budget, self.offline = budget, offline
        #: Updates that an online run makes on a data set, before its first step.
        self.pretrain_updates = 0
        self.ranks = ranks
        self.env_steps = 0
        self.updates = 0
        self.epochs = 0
        self.solved_at_step: int | None = None
        #: The budget of a run that `EarlyStopping` or `fast_dev_run` has ended.
        self.stopped_short_of: int | None = None
        #: Seconds spent in each section of the loop, and the one under way.
        self.sections: dict[str, float] = defaultdict(float)
        self.section: str | None = None
        #: The last value of each logged metric.
        self.latest: dict[str, float] = {}
        self._origin = time.perf_counter()

    @property
    def step(self) -> int:
        """What the budget, cadences and curves count: environment steps, or offline, updates."""
        return self.updates if self.offline else self.env_steps

    @property
    def pretraining(self) -> bool:
        return self.updates < self.pretrain_updates

    @property
    def under_way(self) -> bool:
        """Whether there are losses and returns, which take an update and an episode's end."""
        return self.updates > 0 and (self.offline or "train/return" in self.latest)

    @property
    def progress(self) -> float:
        return min(self.step / self.budget, 1.0)

    @property
    def over(self) -> bool:
        return self.step >= self.budget or self.solved_at_step is not None or bool(self.stopped_short_of)

    @property
    def status(self) -> str:
        if self.solved_at_step is not None:
            return "solved"
        return "finished" if self.over else "interrupted"

    @property
    def seconds(self) -> float:
        """Wall time, summed over every process that has worked on the run."""
        return time.perf_counter() - self._origin

    @contextmanager
    def timing(self, section: str) -> Iterator[None]:
        start, outer, self.section = time.perf_counter(), self.section, section
        yield
        self.section = outer
        self.sections[section] += time.perf_counter() - start

    def state_dict(self) -> dict[str, Any]:
        return {
            "env_steps": self.env_steps,
            "updates": self.updates,
            "epochs": self.epochs,
            "solved_at_step": self.solved_at_step,
            "stopped_short_of": self.stopped_short_of,
            "sections": dict(self.sections),
            "latest": dict(self.latest),
            "seconds": self.seconds,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.env_steps, self.updates = state["env_steps"], state["updates"]
        self.epochs, self.solved_at_step = state.get("epochs", 0), state["solved_at_step"]
        self.stopped_short_of = state.get("stopped_short_of")
        self.sections.update(state["sections"])
        self.latest.update(state["latest"])
        self._origin -= state["seconds"]


class Cadence:
    """Due on crossing a multiple of `every` steps, or `every_seconds` after it was last done.

    Rounds can jump over a multiple, so equality would skip it. A late clock does not catch up.
    """

    def __init__(self, every: int | None, every_seconds: float | None = None) -> None:
        self.every, self.every_seconds = every, every_seconds
        self.last_step = 0
        self._last_time = time.monotonic()

    def default_to(self, every: int) -> None:
        if self.every is None and self.every_seconds is None:
            self.every = max(every, 1)

    @property
    def enabled(self) -> bool:
        return bool(self.every or self.every_seconds)

    @property
    def seconds(self) -> float:
        """Since it was last done."""
        return time.monotonic() - self._last_time

    def crossed_at(self, step: int) -> bool:
        return bool(self.every and step // self.every > self.last_step // self.every)

    def due(self, clock: Clock) -> bool:
        """The same on every rank."""
        if self.crossed_at(clock.step):
            return True
        return self.every_seconds is not None and clock.ranks.any(self.seconds >= self.every_seconds)

    def done(self, step: int) -> None:
        self.last_step, self._last_time = step, time.monotonic()
