"""Changing the environment's parameters over a run."""

import math
import numbers
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_rl.config.files import flatten
from lightning_rl.config.schema import Proportion
from lightning_rl.core.callback import RunCallback
from lightning_rl.core.run import Run, run_of
from lightning_rl.data.online import collecting
from lightning_rl.errors import ConfigError
from lightning_rl.functional.schedules import anneal

Ranges = dict[str, tuple[float, float]]


def _ranges(option: str, given: dict[str, Any] | None) -> Ranges:
    ranges = {}
    for path, value in flatten(given or {}).items():  # A flag splits `model.body_mass` at its dot.
        ends = list(value) if isinstance(value, list | tuple) else [value, value]
        numeric = all(isinstance(end, numbers.Real) and math.isfinite(end) for end in ends)
        if not (numeric and len(ends) == 2 and ends[0] <= ends[1]):
            raise ConfigError(f"--schedule.{option}.{path} must be a factor or [low, high], but is {value}.")
        ranges[path] = (float(ends[0]), float(ends[1]))
    return ranges


class ParameterSchedule(RunCallback):
    """Multiplies attributes of the training environments by factors that move linearly as training goes on.

    The factors apply on top of any task. Evaluation uses the environment without them.

    Args:
        start: The initial factor for each attribute, as in `{force: 3}`. A factor may be a range
            `[low, high]`, from which every episode draws uniformly. Default: 1 for each attribute.
        fraction: The fraction of the budget over which the factors move; with 0, they are final at once. With
            null they never move, which for ranges is domain randomisation.
        end: The final factor for each attribute, for one that should end at another factor than 1. Default: 1
            for each attribute.
    """

    def __init__(
        self,
        start: dict[str, Any] | None = None,
        fraction: Proportion | None = 0.5,
        end: dict[str, Any] | None = None,
    ) -> None:
        self.take_options(ParameterSchedule, "schedule", locals())
        self.start, self.end, self.fraction = _ranges("start", start), _ranges("end", end), fraction
        if not (self.start or self.end):
            raise ConfigError("A schedule needs a --schedule.start or a --schedule.end.")
        if self.end and fraction is None:
            raise ConfigError("--schedule.end is never reached with --schedule.fraction null.")

    def factors(self, progress: float) -> Ranges:
        """c · end + (1 − c) · start for both ends of each range, with c = min(1, progress / fraction)."""
        moved = 0.0 if self.fraction is None else progress / self.fraction if self.fraction else 1.0
        factors = {}
        for path in self.start | self.end:
            first, last = (ranges.get(path, (1.0, 1.0)) for ranges in (self.start, self.end))
            low, high = (anneal("linear", moved, a, b) for a, b in zip(first, last, strict=True))
            factors[path] = last if moved >= 1 else (low, high)  # Exactly.
        return factors

    def join(self, run: Run) -> None:
        run.add_ons.add("schedule")

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._apply(run_of(trainer))

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: object) -> None:
        factors = self._apply(run := run_of(trainer))
        run.algorithm.meter.add({f"task/factor/{path}": sum(ends) / 2 for path, ends in factors.items()})

    def _apply(self, run: Run) -> Ranges:
        collecting(run, "A schedule").set_tasks(factors=(factors := self.factors(run.clock.progress)))
        return factors
