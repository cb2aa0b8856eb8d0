"""How an algorithm's numbers reach Lightning's loggers, callbacks and progress bars."""

import numbers
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any, SupportsFloat

import torch
from torch import Tensor

from lightning_rl.backend.compilation import after_each_run, tracing
from lightning_rl.backend.lightning_internals import QuickHooks, has_trainer
from lightning_rl.core.clock import Clock
from lightning_rl.core.run import run_of

#: What any progress bar shows.
HEADLINES = ("train/return", "eval/return", "holdout/loss")


class Reporting(QuickHooks):
    """The part of `Algorithm` that logs, always against the clock's steps."""

    clock: Clock

    def __init__(self) -> None:
        super().__init__()
        #: What `log` was last given since the last log point: the step, and the value.
        self._unreported: dict[str, tuple[int, SupportsFloat]] = {}

    def report(self, metrics: Mapping[str, SupportsFloat], step: int | None = None) -> None:
        """Log values at once, without averaging them.

        Args:
            metrics: The numbers, by name.
            step: The step to log them at. Default: the current step.
        """
        step = self.clock.step if step is None else step
        values = {name: float(value) for name, value in metrics.items()}
        if run_of(self.trainer).fitting:
            self.clock.latest.update(values)
        self.offer_metrics(values)
        for logger in self.trainer.loggers:
            logger.log_metrics(values, step=step)
            logger.save()

    def offer_metrics(self, metrics: Mapping[str, float]) -> None:
        """Show values to callbacks and progress bars."""
        tensors = torch.tensor(list(metrics.values()), dtype=torch.float64).unbind()
        self.trainer.callback_metrics.update(zip(metrics, tensors, strict=True))
        self.trainer.progress_bar_metrics.update({x: metrics[x] for x in HEADLINES if x in metrics})

    def log(self, name: str, value: Any, prog_bar: bool = False, *args: Any, **options: Any) -> None:
        """Lightning's `log`. In training, a plain value is only noted, and goes out at the next log point."""
        if tracing():
            after_each_run(partial(self._log_later, name, prog_bar, args, options), value)
        elif has_trainer(self) and self.trainer.training and not args and _is_plain(value, options):
            value = value.detach().reshape(()).clone() if isinstance(value, Tensor) else float(value)
            self.trainer.callback_metrics[name] = torch.as_tensor(value, dtype=torch.float64)
            if prog_bar:
                self.trainer.progress_bar_metrics[name] = float(value)
            if options.get("logger") is not False:
                self._unreported[name] = run_of(self.trainer).clock.step, value
        else:  # Lightning cannot tell the size of a round.
            size: Any = {} if len(args) > 8 else {"batch_size": options.get("batch_size") or 1}
            super().log(name, value, prog_bar, *args, **options | size)

    def _log_later(self, name: str, prog_bar: bool, args: Any, options: Any, value: Any) -> None:
        self.log(name, value, prog_bar, *args, **options)

    def report_logged(self) -> None:
        """Send out what `log` has noted."""
        by_step: dict[int, dict[str, SupportsFloat]] = defaultdict(dict)
        for name, (step, value) in self._unreported.items():
            by_step[step][name] = value
        self._unreported = {}
        for step in sorted(by_step):
            self.report(by_step[step], step)


def _is_plain(value: object, options: Mapping[str, Any]) -> bool:
    """One number that needs no reducing. Lightning's own `log` takes longer than a small update."""
    reduced = options.get("on_epoch") or options.get("on_step") is False or options.get("sync_dist")
    return not reduced and (
        value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, numbers.Real)
    )
