"""The last and the best checkpoint, and saving when told to stop."""

import contextlib
import math
import time
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from lightning_rl.backend.pulse import PULSE
from lightning_rl.backend.stopping import Interrupted, StopSignals
from lightning_rl.config.schema import Positive, Whole
from lightning_rl.core.callback import RunCallback
from lightning_rl.core.clock import Cadence
from lightning_rl.core.run import EvaluationResult, Run, run_of
from lightning_rl.data.online import EnvDataModule
from lightning_rl.errors import CheckpointError, ConfigError
from lightning_rl.runs import segments
from lightning_rl.runs.checkpoint_io import AtomicCheckpointIO, read_checkpoint
from lightning_rl.runs.folder import RunFolder, write_bytes
from lightning_rl.runs.pending_save import PendingSave
from lightning_rl.runs.sharing import move_over

DEFAULT_SECONDS = 120.0
#: Ahead of an evaluation: the least work that is worth a save, and the share of its time that this may take.
WORTH_SAVING_SECONDS, SAVING_SHARE = 5.0, 0.02


def _course(config: dict[str, Any]) -> dict[str, Any]:
    """The options that decide which weights a run evaluates."""
    return {
        key: part for key, part in config.items() if key not in ("mlflow", "checkpoint", "log", "trainer")
    }


class Checkpoints(RunCallback, Checkpoint):
    """Saves `last.ckpt`, from which a run resumes, and `best.ckpt`, the weights that evaluated best.

    `last.ckpt` is also saved at the start, at the end, and at the end of the round in which SIGTERM, SIGUSR1,
    SIGHUP or Ctrl-C arrives. This callback runs after all others, so it sees their final state. Of a large
    replay buffer, only the changes are written, beside `last.ckpt` and while training goes on.

    Args:
        every: The number of steps between saves of `last.ckpt`. 0 turns periodic saves off. Default: by time
            only.
        every_seconds: The number of seconds between saves of `last.ckpt`. Default: 120, unless `every` is
            set.
    """

    def __init__(self, every: Whole | None = None, every_seconds: Positive | None = None) -> None:
        self.take_options(Checkpoints, "checkpoint", locals())
        unset = every is None and every_seconds is None
        self.cadence = Cadence(every, DEFAULT_SECONDS if unset else every_seconds)
        self._signals, self._active = StopSignals(), False
        self._pending: PendingSave | None = None

    @property
    def best_model_path(self) -> str:
        """What Lightning's `ckpt_path="best"` means."""
        return str(self.folder.best) if self._joined and self.folder.best.exists() else ""

    def join(self, run: Run) -> None:
        self.folder, self._signals = RunFolder(run.path), run.signals
        self._results: list[EvaluationResult] = []
        run.evaluated.subscribe(self._results.append)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        trainer.strategy.checkpoint_io, self._active = AtomicCheckpointIO(), run_of(trainer).keeps_files
        if self._active:
            self._signals.hold(announce=trainer.is_global_zero)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._best, evaluation = (-math.inf, -math.inf), run_of(trainer).evaluation
        self._metric = evaluation.ranked_by if evaluation else "return"
        #: Whether `best.ckpt` is no newer than `last.ckpt`; and whether it is of steps that we discard.
        self._best_is_saved, self._best_is_discarded = True, False
        self._recalled: Path | None = None
        if trainer.ckpt_path is not None:
            self._recall_best(run_of(trainer))
        elif self._active and self.folder.last.exists():
            raise ConfigError(
                f'{self.folder.path} holds a run. Resume it with ckpt_path="last", or choose another '
                "default_root_dir."
            )

    def _recall_best(self, run: Run) -> None:
        """After a kill, `best.ckpt` can be newer than `last.ckpt`. It stays if those steps are repeated."""
        for path in (self.folder.best, self.folder.saved_best):
            with contextlib.suppress(CheckpointError):
                best = read_checkpoint(path)
                newer = best["step"] > run.clock.step or run.clock.pretraining
                if newer and _course(best["config"]) != _course(run.algorithm.describe_run()):
                    self._best_is_discarded |= path == self.folder.best
                    continue
                self._recalled, self._best_is_saved = path, not newer
                if best.get("score_metric", "return") == self._metric:
                    self._best = best.get("score", -math.inf), best.get("eval_return", 0.0)
                    run.best = {"step": best["step"], "score": self._best[0]}
                return

    def _restore_best(self) -> None:
        if self._best_is_discarded:
            move_over(self.folder.best, self.folder.discarded_best)
        if self._recalled == self.folder.saved_best:
            move_over(self.folder.saved_best, self.folder.best)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._signals.override_lightning(trainer)
        self.cadence.done(run_of(trainer).clock.step)
        self._step, self._save_seconds = self.cadence.last_step, 0.0
        if trainer.ckpt_path is None:
            self._keep_best(trainer)
            self._save(trainer)
        elif self._active and trainer.is_global_zero:
            self._restore_best()
        self._heed_signals(trainer)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: object) -> None:
        run = run_of(trainer)
        self._settle(trainer, wait=False)
        self._keep_best(trainer)
        if not run.epoch_over:  # Else other callbacks have yet to see the epoch's end.
            self._save_if_due(trainer, run)
        self._heed_signals(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if (run := run_of(trainer)).epoch_over and not trainer.should_stop:
            self._save_if_due(trainer, run)

    def _save_if_due(self, trainer: Trainer, run: Run) -> None:
        if (self.cadence.due(run.clock) | self._due_ahead_of_evaluation(run)) and not run.clock.over:
            self._save(trainer)

    def _due_ahead_of_evaluation(self, run: Run) -> bool:
        """A signal gives up a long evaluation without a save, so save a round earlier if that is cheap."""
        clock, before, self._step = run.clock, self._step, run.clock.step
        if not (self.cadence.enabled and run.evaluation and run.evaluation.cadence.enabled):
            return False
        coming = 2 * clock.step - before
        if coming < clock.budget and not run.evaluation.cadence.crossed_at(coming):
            return False
        return clock.ranks.any(
            self.cadence.seconds > max(WORTH_SAVING_SECONDS, self._save_seconds / SAVING_SHARE)
        )

    def _heed_signals(self, trainer: Trainer) -> None:
        """A signal to one rank stops all."""
        if number := next(filter(None, run_of(trainer).clock.ranks.gather(self._signals.received)), None):
            self._signals.take(number)
            trainer.should_stop = True

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save(trainer)
        self._settle(trainer)

    def _keep_best(self, trainer: Trainer) -> None:
        """At the round's end, since only then is it known whether an evaluation solved the task."""
        run = run_of(trainer)
        clock = run.clock
        while self._results and self._active:
            result = self._results.pop(0)
            rank = result.score, result.metrics.get("eval/return", 0.0)  # Success rates often tie.
            if rank >= self._best or clock.solved_at_step == result.step:
                self._best, run.best = rank, {"step": result.step, "score": result.score}
                entries: dict[str, Any] = {"score": result.score, "score_metric": self._metric}
                entries["step"] = result.step
                if run.data.source is not None:
                    entries["eval_return"] = rank[1]
                if not clock.offline:
                    entries["env_steps"] = result.step
                if result.state is not None:
                    entries["state_dict"] = result.state
                self._settle(trainer)  # So that a resume has only one earlier best to go back to.
                with clock.timing("save"), run.data.left_out():
                    self._set_best_aside(trainer)
                    trainer.save_checkpoint(self.folder.best, weights_only=True, storage_options=entries)

    def _set_best_aside(self, trainer: Trainer) -> None:
        """Until the next save, a resume would go back to it."""
        if self._best_is_saved and trainer.is_global_zero and self.folder.best.exists():
            with contextlib.suppress(OSError):  # The save that follows reports a full disk.
                write_bytes(self.folder.saved_best, self.folder.best.read_bytes())
        self._best_is_saved = False

    def _save(self, trainer: Trainer) -> None:
        if not self._active:
            return
        self._settle(trainer)
        began = time.monotonic()
        with (run := run_of(trainer)).clock.timing("save"), PULSE.excused():
            # A copy for MLflow, without the replay. It goes first: a run is over once `last.ckpt` says so.
            with run.data.left_out():
                trainer.save_checkpoint(self.folder.policy, weights_only=True)
            self._save_last(trainer, run)
        self._save_seconds = time.monotonic() - began
        self.cadence.done(run.clock.step)

    def _save_last(self, trainer: Trainer, run: Run) -> None:
        folder, data = self.folder, run.data
        shelving = data.shelving if isinstance(data, EnvDataModule) else lambda _: contextlib.nullcontext()
        with shelving(folder.segments) as shelf:
            trainer.save_checkpoint(folder.staged if shelf else folder.last, weights_only=False)
        if shelf:
            self._pending = PendingSave(folder, run.clock.ranks, shelf.names, shelf.unwritten)
            return
        self._note_saved(trainer)
        if trainer.is_global_zero:  # The replay may have been large, before it was emptied.
            folder.staged.unlink(missing_ok=True)
            segments.prune(folder.segments, keep=())

    def _settle(self, trainer: Trainer, wait: bool = True) -> None:
        """Take in the outcome of the save that is being written, if there is one."""
        if self._pending is None:
            return
        with run_of(trainer).clock.timing("save"), PULSE.excused():
            if self._pending.finished(wait):
                self._pending = None
                self._note_saved(trainer)

    def _note_saved(self, trainer: Trainer) -> None:
        self._best_is_saved = True
        if trainer.is_global_zero:
            self.folder.saved_best.unlink(missing_ok=True)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        # So that `max_time` limits each process; restored, it would stop every resumed run at once.
        checkpoint["callbacks"].pop("Timer", None)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._signals.release(trainer)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.give_up()
        self._signals.release(trainer)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._active and self._signals.received is not None and not run_of(trainer).clock.over:
            # Lightning's launcher would answer another rank's exit code by killing rank 0.
            stop = Interrupted(128 + self._signals.received if trainer.is_global_zero else 0)
            stop.add_note("The run is saved. Call fit with ckpt_path='last' to go on.")  # Notebooks show it.
            raise stop
