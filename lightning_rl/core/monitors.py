"""Lightning's `EarlyStopping` and `ModelCheckpoint` in this loop: when they act, and what a stop means."""

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.callbacks.early_stopping import EarlyStoppingReason

from lightning_rl.backend.lightning_internals import act_on
from lightning_rl.core.clock import Clock
from lightning_rl.core.trainer import Monitor, is_evaluated, monitors_of
from lightning_rl.errors import ConfigError, notices, suggest


class Monitors:
    """Make it before a checkpoint restores them."""

    def __init__(self, trainer: Trainer, clock: Clock) -> None:
        self._trainer, self._clock = trainer, clock
        self._metrics: dict[Monitor, str] = {part: str(part.monitor) for part in monitors_of(trainer)}
        self.monitored = list(self._metrics.values())
        self._patience = {part: part.patience for part in self._metrics if isinstance(part, EarlyStopping)}
        #: Those whose metric comes only at an epoch's end, and those that the last validation left out.
        self._by_epoch, self._waiting = set[Monitor](), set[Monitor]()

    def resume(self) -> None:
        """A stop stands until the budget or the patience changes. Lightning would restore the old one."""
        clock, stoppers = self._clock, self._stoppers()
        same = all(part.patience == self._patience[part] for part in stoppers)
        if not (stoppers and same and clock.stopped_short_of == clock.budget):
            clock.stopped_short_of = None
            for stopper in stoppers:
                stopper.stopping_reason, stopper.wait_count = EarlyStoppingReason.NOT_STOPPED, 0
        for part, patience in self._patience.items():
            part.patience = patience

    def _stoppers(self) -> list[EarlyStopping]:
        """Those that have said to stop."""
        stoppers = (part for part in self._metrics if isinstance(part, EarlyStopping))
        return [part for part in stoppers if part.stopping_reason != EarlyStoppingReason.NOT_STOPPED]

    def note_stop(self) -> None:
        if self._stoppers() and not self._clock.over:
            self._clock.stopped_short_of = self._clock.budget

    def _too_early(self, metric: str) -> bool:
        return not self._clock.under_way and metric not in self._trainer.callback_metrics

    def before_validation(self, ends_epoch: bool) -> None:
        """One that watches training waits if the epoch is about to end, since that may log its metric."""
        logged, self._waiting = self._trainer.callback_metrics, set()
        for part, metric in self._metrics.items():
            if is_evaluated(metric):
                if metric not in logged and getattr(part, "strict", True):
                    name, hint = type(part).__name__, suggest(metric, logged)
                    raise ConfigError(f"{name} monitors {metric}, which has not been logged.{hint}")
            elif ends_epoch or metric not in logged or part in self._by_epoch:
                self._waiting.add(part)
                if not (ends_epoch or self._too_early(metric)):
                    self._by_epoch.add(part)
            act_on(part, validation=part not in self._waiting)

    def before_epoch_end(self, whole: bool, validates: bool) -> None:
        """A stop in mid-epoch brings them nothing new."""
        due = self._waiting | self._by_epoch if validates else self._metrics.keys()
        for part, metric in self._metrics.items():
            act_on(part, validation=not (whole and part in due) or self._too_early(metric))
        self._waiting = set()

    def note_unseen(self) -> None:
        for part, metric in self._metrics.items():
            if self._clock.over and metric not in (logged := self._trainer.callback_metrics):
                hint = suggest(metric, logged)
                notices.warning(f"{type(part).__name__} monitors {metric}, which was never logged.{hint}")
