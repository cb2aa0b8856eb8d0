"""Progress through the budget."""

import statistics
import sys
import time
from collections import deque
from datetime import timedelta

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from rich import progress
from rich.console import Console
from rich.table import Column

from lightning_rl.backend import compilation
from lightning_rl.callbacks.epochs import STEP
from lightning_rl.callbacks.evaluation import HELD_OUT_LOSS
from lightning_rl.core.batches import Round
from lightning_rl.core.clock import Clock
from lightning_rl.core.reporting import HEADLINES
from lightning_rl.core.run import run_of
from lightning_rl.errors import show_score

REDRAW_SECONDS = 0.2
LINE_SECONDS = 10.0


class Progress(ProgressBar):
    """Shows a progress bar with the return, speed and time left, or plain lines if there is no terminal."""

    def __init__(self) -> None:
        super().__init__()
        self._enabled = True
        self._bar: progress.Progress | None = None

    def enable(self) -> None:
        self._enabled = True

    def disable(self) -> None:
        self._enabled = False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        clock = run_of(trainer).clock
        self._returns: deque[float] = deque(maxlen=25)
        self._marks = deque([(time.monotonic(), clock.step)], maxlen=50)
        if self._enabled and sys.stdout.isatty():
            # The bar takes the width that the text leaves.
            bar = progress.BarColumn(bar_width=None, table_column=Column(ratio=1))
            columns = (bar, progress.TextColumn("{task.description}", markup=False))
            self._bar = progress.Progress(*columns, console=Console(), auto_refresh=False, expand=True)
            self._task = self._bar.add_task("", total=clock.budget, completed=clock.step)
            self._bar.start()
        self._compiled: set[str] = set()
        compilation.watchers.append(self._show_compiling)

    def _show_compiling(self, what: str) -> None:
        text = f"Compiling {what}, which can take a minute the first time..."
        if self._bar is not None:
            self._bar.update(self._task, description=text, refresh=True)
        elif self._enabled and what not in self._compiled:
            print(text, flush=True)
        self._compiled.add(what)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: object, batch: Round, *args: object
    ) -> None:
        self._returns.extend(episode.total_reward for episode in batch.episodes)
        if time.monotonic() - self._marks[-1][0] >= (REDRAW_SECONDS if self._bar else LINE_SECONDS):
            self._show(run_of(trainer).clock)

    def _show(self, clock: Clock) -> None:
        if not self._enabled:
            return
        self._marks.append((time.monotonic(), clock.step))
        (start, start_steps), (now, steps) = self._marks[0], self._marks[-1]
        speed = (steps - start_steps) / max(now - start, 1e-9)
        parts = [f"{steps:,}/{clock.budget:,} {'updates' if clock.offline else 'steps'}"]
        if clock.pretraining:
            parts.append(f"pretraining {clock.updates:,}/{clock.pretrain_updates:,}")
        if self._returns:
            parts.append(f"return {show_score(statistics.fmean(self._returns))}")
        if "eval/return" in clock.latest:
            parts.append(f"eval {show_score(clock.latest['eval/return'])}")
        elif HELD_OUT_LOSS in clock.latest:
            parts.append(f"held-out loss {clock.latest[HELD_OUT_LOSS]:,.4g}")
        chosen = self.trainer.progress_bar_metrics.items()
        parts += [f"{name} {value:,.4g}" for name, value in chosen if name not in (*HEADLINES, STEP)]
        parts.append(f"{speed:,.0f}/s")
        if speed and not clock.over:
            parts.append(f"{timedelta(seconds=round((clock.budget - steps) / speed))} left")
        if self._bar is None:
            print("  ".join(parts), flush=True)
        else:
            self._bar.update(self._task, completed=steps, description="  ".join(parts), refresh=True)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        run = run_of(trainer)
        if len(self._marks) == 1 or self._marks[-1][1] != run.clock.step:
            self._show(run.clock)
        self._stop()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._stop()

    def _stop(self) -> None:
        if self._show_compiling in compilation.watchers:
            compilation.watchers.remove(self._show_compiling)
        bar, self._bar = self._bar, None
        if bar is not None:
            bar.stop()
