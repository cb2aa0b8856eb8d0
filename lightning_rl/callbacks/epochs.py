"""A run in Lightning's terms: a stretch between evaluations is an epoch, and an evaluation a validation."""

import math
from contextlib import ExitStack
from functools import partial
from typing import Any, cast

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.callbacks.early_stopping import EarlyStoppingReason

from lightning_rl.backend import lightning_internals as internals
from lightning_rl.backend.lightning_internals import swap
from lightning_rl.core.batches import Round
from lightning_rl.core.callback import RunCallback
from lightning_rl.core.clock import Cadence
from lightning_rl.core.run import EvaluationResult, Run, run_of
from lightning_rl.core.schedulers import Schedulers
from lightning_rl.core.trainer import is_evaluated, monitors_of, validation_interval
from lightning_rl.errors import ConfigError, notices, suggest
from lightning_rl.runs.loggers import log_options

#: Where nothing else says how many.
EPOCHS = 10
#: The key under which checkpoints' names and progress bars get the clock's step.
STEP = "step"


class Epochs(RunCallback):
    """Drives what Lightning's users attach to epochs and validations. Every trainer gets one."""

    def __init__(self) -> None:
        #: Gives the trainer its own settings back.
        self._undo = ExitStack()

    def join(self, run: Run) -> None:
        self._results: list[EvaluationResult] = []
        self._saved: list[list[Any]] = []
        run.evaluated.subscribe(self._results.append)
        if run.fitting:
            self._plan(run, run.algorithm.trainer)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        run = run_of(trainer)
        internals.route_logs(self._undo, trainer, lambda: run.logged, partial(self._publish, run))

    def _publish(self, run: Run, metrics: Any) -> None:
        run.algorithm.report(metrics, run.validating and run.validating.step)

    def _plan(self, run: Run, trainer: Trainer) -> None:
        """The budget ends a run, so `max_epochs` can only say into how many epochs it is cut."""
        budget, evaluation, loop = run.clock.budget, run.evaluation, trainer.fit_loop
        given = max(trainer.max_epochs or 0, 0)
        if evaluation and (interval := validation_interval(trainer, budget, given or EPOCHS)):
            evaluation.cadence = Cadence(*interval)
        by_evaluation = evaluation and not given and (trainer.check_val_every_n_epoch or 1) == 1
        every = evaluation.cadence.every if evaluation and by_evaluation else None
        run.epoch_steps = every or math.ceil(budget / (given or EPOCHS))
        self._validates = bool(evaluation and evaluation.cadence.enabled and trainer.limit_val_batches)
        self._trials, self._planned = 0, math.ceil(budget / max(run.epoch_steps, run.data.round_steps))
        if run.trial_rounds:
            swap(self._undo, loop.epoch_loop, "max_steps", -1)
            swap(self._undo, trainer, "limit_train_batches", 1.0)
        if (
            trainer.max_epochs == 0
            or trainer.limit_train_batches != 1.0
            or isinstance(trainer.limit_train_batches, int)
        ):
            run.epoch_steps, self._planned = budget, 0  # Lightning's own epochs, and its limit on them.
        else:
            swap(self._undo, loop, "max_epochs", given or self._planned)
            if given > 1:
                notices.warning(f"max_epochs cuts the budget of {budget:,} steps into {given:,} epochs.")
        if internals.validation_seconds(trainer) is None:
            swap(self._undo, trainer, "val_check_interval", 1.0)
        self._log_every = trainer.log_every_n_steps  # Lightning would warn of epochs with fewer batches.
        swap(self._undo, trainer, "log_every_n_steps", 0)
        internals.validate_on_demand(self._undo, trainer)
        internals.keep_scheduler_monitors(self._undo, trainer)
        self._keepers = [part for part in trainer.checkpoint_callbacks if isinstance(part, ModelCheckpoint)]
        for keeper in self._keepers:
            internals.heed_intervals(self._undo, keeper)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        run, self._monitors = run_of(trainer), monitors_of(trainer)
        self._schedulers, clock = Schedulers(trainer), run.clock
        if len(self._saved) == len(self._schedulers.state):
            self._schedulers.state = self._saved
        watched = [part.monitor for part in self._monitors] + self._schedulers.monitored
        run.needs_success |= any(name.endswith("/success_rate") for name in watched if name)
        self._watches_training = not all(is_evaluated(name) for name in watched if name)
        for part in self._monitors:
            internals.act_on(part, validation=self._validates)
            if not self._validates and is_evaluated(str(part.monitor)):
                raise ConfigError(f"{type(part).__name__} monitors {part.monitor}, and evaluations are off.")
        if clock.stopped_short_of != clock.budget or not self._stoppers():
            clock.stopped_short_of = None
            for stopper in self._stoppers():
                stopper.stopping_reason = EarlyStoppingReason.NOT_STOPPED
        internals.set_epoch(trainer, clock.epochs)
        internals.set_logging_step(trainer, clock.step)
        self._allow_epoch(trainer, clock.epochs)
        self._step, self._updates = clock.step, clock.updates
        run.algorithm.offer(clock.latest)
        log_options(trainer, run.algorithm.describe_run())

    def _allow_epoch(self, trainer: Trainer, epoch: int) -> None:
        if self._planned:
            trainer.fit_loop.max_epochs = max(trainer.max_epochs or 0, epoch + 1)

    def _stoppers(self) -> list[EarlyStopping]:
        """Those that have said to stop."""
        stoppers = (part for part in self._monitors if isinstance(part, EarlyStopping))
        return [part for part in stoppers if part.stopping_reason != EarlyStoppingReason.NOT_STOPPED]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer.log_every_n_steps = self._log_every

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        run_of(trainer).epoch_over = False

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: object, batch: Round, *args: object
    ) -> None:
        run = run_of(trainer)
        clock, schedulers = run.clock, self._schedulers
        learned, crossed = (
            clock.updates > self._updates,
            clock.step // run.epoch_steps > self._step // run.epoch_steps,
        )
        self._step, self._updates = clock.step, clock.updates
        if learned and schedulers.state:
            schedulers.step("step")
        if run.trial_rounds and (learned or batch.replay is None) and clock.step:
            self._count_trial(run, trainer)
        if crossed:
            clock.epochs, run.epoch_over = clock.epochs + 1, True
            run.algorithm.report_logged()
            if clock.updates:
                schedulers.step("epoch")
        while self._results:
            self._validate(run, trainer, self._results.pop(0))
        if (crossed or trainer.should_stop) and self._watches_training and not self._validates:
            self._refresh(run, trainer)
            if crossed and clock.updates:
                schedulers.step_on_plateau()
        if crossed or run.logged or trainer.should_stop or self._keepers:
            self._show_step(trainer, clock.step)
        internals.set_logging_step(trainer, clock.step - 1)

    def _count_trial(self, run: Run, trainer: Trainer) -> None:
        self._trials += 1
        if self._trials >= run.trial_rounds:
            run.clock.stopped_short_of, trainer.should_stop = run.clock.budget, True
            if run.evaluation:
                run.evaluation.poll(run)

    def _show_step(self, trainer: Trainer, step: int) -> None:
        trainer.callback_metrics[STEP] = torch.tensor(step)
        trainer.progress_bar_metrics[STEP] = cast(Any, f"{step:,}")  # A bar would round a number.

    def _refresh(self, run: Run, trainer: Trainer) -> None:
        if self._watches_training and (run.epoch_over or run.validating or run.clock.over):
            run.monitoring.emit()

    def _validate(self, run: Run, trainer: Trainer, result: EvaluationResult) -> None:
        """An evaluation of an untrained policy is left out, as Lightning's sanity check is."""
        clock = run.clock
        warming_up = run.algorithm.needs.replay is not None and not clock.updates
        if warming_up or not (result.step or clock.pretrain_updates) or not self._validates:
            return
        run.validating = result
        self._refresh(run, trainer)
        run.algorithm.offer(result.metrics)
        self._show_step(trainer, result.step)
        internals.run_validation(trainer)
        run.validating = None
        self._show_step(trainer, clock.step)
        if self._results:  # ModelCheckpoint saves once per `global_step`.
            internals.count_rounds(trainer)
        self._note_stop(run)

    def _note_stop(self, run: Run) -> None:
        if self._stoppers() and not run.clock.over:
            run.clock.stopped_short_of = run.clock.budget

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not (run := run_of(trainer)).fitting:
            self._assess(run, testing=False)

    def on_test_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._assess(run_of(trainer), testing=True)

    def _assess(self, run: Run, testing: bool) -> None:
        algorithm = run.algorithm
        assert run.evaluation is not None
        step = run.clock.step if algorithm.loaded_step is None else algorithm.loaded_step
        run.validating = result = run.evaluation.assess(run, step, testing)
        algorithm.log_dict({name: torch.tensor(x, dtype=torch.float64) for name, x in result.metrics.items()})

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not run_of(trainer).fitting:
            return
        self._schedulers.step_on_plateau()
        for part in self._monitors:
            if (
                not isinstance(part, EarlyStopping)
                and (name := str(part.monitor)) not in trainer.callback_metrics
            ):
                hint = suggest(name, trainer.callback_metrics)
                raise ConfigError(f"{type(part).__name__} monitors {name}, which has not been logged.{hint}")

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not run_of(trainer).clock.over and not trainer.should_stop:
            self._allow_epoch(trainer, trainer.current_epoch + 1)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._note_stop(run_of(trainer))

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if (run := run_of(trainer)).clock.over:  # Else the checkpoint has them, for the next log point.
            run.algorithm.report_logged()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        run_of(trainer).validating = None
        self._undo.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._undo.close()

    def state_dict(self) -> dict[str, Any]:
        state = self._schedulers.state if hasattr(self, "_schedulers") else None
        return {"schedulers": state} if state else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._saved = state_dict["schedulers"]
