"""A run in Lightning's terms: a stretch between evaluations is an epoch, and an evaluation a validation."""

import math
from contextlib import ExitStack
from functools import partial
from typing import Any, cast

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_rl.backend import lightning_internals as internals
from lightning_rl.backend.lightning_internals import swap
from lightning_rl.core.batches import Round
from lightning_rl.core.callback import RunCallback
from lightning_rl.core.clock import Cadence
from lightning_rl.core.monitors import Monitors
from lightning_rl.core.run import EvaluationResult, Run, run_of
from lightning_rl.core.schedulers import Schedulers
from lightning_rl.core.trainer import VALIDATION_HOOKS, is_evaluated, overridden, validation_interval
from lightning_rl.errors import ConfigError, notices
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
        self._scheduled: list[list[Any]] = []

    def join(self, run: Run) -> None:
        self._results: list[EvaluationResult] = []
        self._scheduled, self._trials = [], 0
        run.evaluated.subscribe(self._results.append)
        if run.fitting:
            self._monitors = Monitors(run.algorithm.trainer, run.clock)
            self._plan(run, run.algorithm.trainer)
            self._take_over(run, run.algorithm.trainer)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        run = run_of(trainer)
        internals.route_logs(self._undo, trainer, lambda: run.logged, partial(_publish, run))

    def _plan(self, run: Run, trainer: Trainer) -> None:
        """The budget ends a run, so `max_epochs` can only say into how many epochs it is cut."""
        budget, evaluation, given = run.clock.budget, run.evaluation, max(trainer.max_epochs or 0, 0)
        if evaluation and (interval := validation_interval(trainer, budget, given or EPOCHS)):
            evaluation.cadence = Cadence(*interval)
            run.options["eval"] = run.options["eval"] | dict(
                zip(("every", "every_seconds"), interval, strict=True)
            )
        self._validates = bool(evaluation and evaluation.cadence.enabled and trainer.limit_val_batches)
        limit = 1.0 if run.trial_rounds else trainer.limit_train_batches
        #: With a limit on them, epochs are Lightning's own.
        self._cuts = trainer.max_epochs != 0 and isinstance(limit, float) and limit == 1
        run.epoch_steps = budget
        if not self._cuts:
            return
        run.epoch_steps = math.ceil(budget / (given or EPOCHS))
        if evaluation and not given and (trainer.check_val_every_n_epoch or 1) == 1:
            run.epoch_steps = evaluation.cadence.every or run.epoch_steps
        count = given or math.ceil(budget / max(run.epoch_steps, run.data.round_steps))
        swap(self._undo, trainer.fit_loop, "max_epochs", count)
        if given > 1:
            notices.warning(f"max_epochs cuts the budget of {budget:,} steps into {given:,} epochs.")

    def _take_over(self, run: Run, trainer: Trainer) -> None:
        """Keep Lightning from reading, in batches, the settings that we have read in steps."""
        undo, self._log_every = self._undo, cast(Any, trainer).log_every_n_steps
        swap(undo, trainer, "log_every_n_steps", 0)  # Until it has had its chance to warn of short epochs.
        if internals.validation_seconds(trainer) is None:
            swap(undo, trainer, "val_check_interval", 1.0)
        if run.trial_rounds:
            swap(undo, trainer.fit_loop.epoch_loop, "max_steps", -1)
            swap(undo, trainer, "limit_train_batches", 1.0)
        internals.validate_on_demand(undo, trainer)
        internals.keep_scheduler_monitors(undo, trainer)
        self._keepers = [part for part in trainer.checkpoint_callbacks if isinstance(part, ModelCheckpoint)]
        for keeper in self._keepers:
            internals.heed_intervals(undo, keeper)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        run = run_of(trainer)
        clock, self._schedulers = run.clock, Schedulers(trainer, self._scheduled)
        self._scheduled = self._schedulers.state
        self._monitors.resume()
        watched = self._monitors.monitored + self._schedulers.monitored
        if not self._validates and (metric := next(filter(is_evaluated, watched), None)):
            advice = "Set --eval.every." if run.evaluation else "Add an Evaluation callback."
            raise ConfigError(f"{metric} is monitored, and evaluations are off. {advice}")
        if run.evaluation is None and (hooks := overridden(trainer, VALIDATION_HOOKS)):
            notices.warning(f"{hooks[0]} is called only in a run with an Evaluation callback.")
        run.needs_success |= any(name.endswith("/success_rate") for name in watched)
        self._watches_training = not all(map(is_evaluated, watched))
        self._step, self._updates = clock.step, clock.updates
        internals.set_epoch(trainer, clock.epochs)
        internals.set_logging_step(trainer, clock.step)
        self._allow_epoch(trainer, clock.epochs)
        run.algorithm.offer_metrics(clock.latest)
        log_options(trainer, run.algorithm.describe_run())

    def _allow_epoch(self, trainer: Trainer, epoch: int) -> None:
        """A resumed run may have had more epochs than its present options would have given it."""
        if self._cuts:
            trainer.fit_loop.max_epochs = max(trainer.max_epochs or 0, epoch + 1)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        cast(Any, trainer).log_every_n_steps = self._log_every

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        run_of(trainer).epoch_over = False

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: object, batch: Round, *args: object
    ) -> None:
        run = run_of(trainer)
        clock, learned = run.clock, run.clock.updates > self._updates
        run.epoch_over = clock.step // run.epoch_steps > self._step // run.epoch_steps
        self._step, self._updates = clock.step, clock.updates
        if learned and self._scheduled:
            self._schedulers.step("step")
        if run.trial_rounds and (learned or batch.replay is None) and clock.step:
            self._count_trial(run, trainer)
        if run.epoch_over:
            self._end_epoch(run)
        while self._results:
            self._validate(run, trainer, self._results.pop(0))
        if run.epoch_over or run.logged or trainer.should_stop or self._keepers:
            _show_step(trainer, clock.step)
        internals.set_logging_step(trainer, clock.step - 1)

    def _count_trial(self, run: Run, trainer: Trainer) -> None:
        self._trials += 1
        if self._trials >= run.trial_rounds:
            run.clock.stopped_short_of, trainer.should_stop = run.clock.budget, True
            if run.evaluation:
                run.evaluation.poll(run)

    def _end_epoch(self, run: Run) -> None:
        """Before any checkpoint of this round, so that a resumed run does not miss it."""
        run.clock.epochs += 1
        run.algorithm.report_logged()
        if self._watches_training and not self._validates:
            run.monitoring.emit()
        if run.clock.updates:
            self._schedulers.step("epoch")
            if not self._validates:
                self._schedulers.step_on_plateau(run.clock.under_way)

    def _validate(self, run: Run, trainer: Trainer, result: EvaluationResult) -> None:
        """An evaluation of an untrained policy is left out, as Lightning's sanity check is."""
        clock = run.clock
        warming_up = run.algorithm.needs.replay is not None and not clock.updates
        if warming_up or not (result.step or clock.pretrain_updates) or not self._validates:
            return
        if self._watches_training:
            run.monitoring.emit()
        run.algorithm.offer_metrics(result.metrics)
        self._monitors.before_validation((run.epoch_over or clock.over) and result.step == clock.step)
        _show_step(trainer, result.step)
        run.validating = result
        internals.run_validation(trainer)
        run.validating = None
        _show_step(trainer, clock.step)
        if self._results:  # ModelCheckpoint saves once per `global_step`.
            internals.count_rounds(trainer)
        self._monitors.note_stop()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if (run := run_of(trainer)).fitting:
            self._schedulers.step_on_plateau(run.clock.under_way)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        run = run_of(trainer)
        whole = run.epoch_over or run.clock.over or not self._cuts
        if whole and self._watches_training:
            run.monitoring.emit()
        self._monitors.before_epoch_end(whole, self._validates)
        if not run.clock.over and not trainer.should_stop:
            self._allow_epoch(trainer, trainer.current_epoch + 1)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._monitors.note_stop()

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._monitors.note_unseen()
        if (run := run_of(trainer)).clock.over:  # Else the checkpoint has them, for the next log point.
            run.algorithm.report_logged()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        run_of(trainer).validating = None
        self._undo.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._undo.close()

    def state_dict(self) -> dict[str, Any]:
        return {"schedulers": self._scheduled} if self._scheduled else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._scheduled = state_dict["schedulers"]


def _publish(run: Run, metrics: Any) -> None:
    run.algorithm.report(metrics, run.validating and run.validating.step)


def _show_step(trainer: Trainer, step: int) -> None:
    trainer.callback_metrics[STEP] = torch.tensor(step)
    trainer.progress_bar_metrics[STEP] = cast(Any, f"{step:,}")  # A bar would round a number.
