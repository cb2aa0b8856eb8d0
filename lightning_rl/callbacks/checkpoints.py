"""The last and the best checkpoint, and saving when told to stop."""

import signal
import threading
from types import FrameType
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint

from lightning_rl.callbacks.evaluation import find_evaluation
from lightning_rl.core.checkpoint_io import AtomicCheckpointIO
from lightning_rl.core.clock import Cadence
from lightning_rl.errors import ConfigError
from lightning_rl.runs.folder import RunFolder

DEFAULT_SECONDS = 120.0
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]


class Interrupted(SystemExit):
    """Raised by `fit` after a signal, once the run is saved. Its code is the shell's, 128 + the signal."""


class Checkpoints(Checkpoint):
    """Saves `last.ckpt`, from which a run resumes, and `best.ckpt`, the weights that evaluated best.

    `last.ckpt` is also saved at the start, at the end, and at the end of the round in which SIGTERM,
    SIGUSR1 or Ctrl-C arrives. Lightning runs this callback after all others, so it sees their final state.

    Args:
        every: Steps between saves. 0 turns periodic saves off.
        every_seconds: Seconds between saves. Default, if neither is given: 120.
    """

    def __init__(self, every: int | None = None, every_seconds: float | None = None) -> None:
        unset = every is None and every_seconds is None
        self.cadence = Cadence("checkpoint", every, DEFAULT_SECONDS if unset else every_seconds)
        self._best: float | None = None
        self._signal: int | None = None

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        self.folder = RunFolder(trainer.default_root_dir)
        self._best = self._signal = None
        trainer.strategy.checkpoint_io = AtomicCheckpointIO()

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.ckpt_path is None and self.folder.last.exists():
            raise ConfigError(
                f"{self.folder.path} holds a run. Resume it with ckpt_path={str(self.folder.last)!r}, "
                "or choose another default_root_dir."
            )

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        # After Lightning's handlers, which stop mid-round and exit with 0. It restores the first ones.
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                signal.signal(number, self._on_signal)
        self.cadence.done(pl_module.clock.env_steps)
        if trainer.ckpt_path is None:
            self._keep_best(trainer, pl_module)
            self._save(trainer, pl_module)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if number == self._signal == signal.SIGINT:
            raise KeyboardInterrupt  # A second Ctrl-C does not wait.
        self._signal = number

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *args: Any) -> None:
        self._keep_best(trainer, pl_module)
        if self._signal is not None:
            trainer.should_stop = True
        elif not trainer.should_stop and self.cadence.due(pl_module.clock.env_steps):
            self._save(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._save(trainer, pl_module)
        # `last.ckpt` holds the replay, which is too large to send to MLflow.
        trainer.save_checkpoint(self.folder.policy, weights_only=True)

    def _keep_best(self, trainer: Trainer, algorithm: Any) -> None:
        evaluation, clock = find_evaluation(trainer), algorithm.clock
        if evaluation is None or evaluation.step != clock.env_steps:
            return
        if self._best is None or evaluation.score >= self._best or clock.solved_at_step is not None:
            self._best = evaluation.score
            with clock.timing("save"):
                trainer.save_checkpoint(self.folder.best, weights_only=True)

    def _save(self, trainer: Trainer, algorithm: Any) -> None:
        with algorithm.clock.timing("save"):
            trainer.save_checkpoint(self.folder.last, weights_only=False)
        self.cadence.done(algorithm.clock.env_steps)

    def teardown(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        if self._signal is not None and not pl_module.clock.over:
            raise Interrupted(128 + self._signal)

    def state_dict(self) -> dict[str, Any]:
        return {"best": self._best}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._best = state_dict["best"]
