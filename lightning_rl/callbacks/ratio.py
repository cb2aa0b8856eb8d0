"""The replay ratio."""

from fractions import Fraction
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_rl.config.schema import Positive
from lightning_rl.core.batches import Round
from lightning_rl.core.callback import RunCallback
from lightning_rl.core.run import Run
from lightning_rl.errors import ConfigError


class ReplayRatio(RunCallback):
    """Grants replay updates in proportion to environment steps. The warm-up earns none.

    Args:
        updates_per_step: Gradient updates per environment step; fractions carry over. Default: the
            algorithm's own.
        replayed_per_step: Instead, replayed steps per environment step, as DreamerV3's paper counts: updates
            per step times the steps in a batch.
    """

    def __init__(
        self, updates_per_step: Positive | None = None, replayed_per_step: Positive | None = None
    ) -> None:
        self.take_options(ReplayRatio, "ratio", locals())
        if updates_per_step and replayed_per_step:
            raise ConfigError(
                "Set --ratio.updates_per_step or --ratio.replayed_per_step, and the other to null."
            )
        self.updates_per_step, self.replayed_per_step = updates_per_step, replayed_per_step
        self._ratio = Fraction(0)
        self._credit = Fraction(0)

    def join(self, run: Run) -> None:
        replay = run.algorithm.needs.replay
        option = "updates_per_step" if self.updates_per_step else "replayed_per_step"
        if (self.updates_per_step or self.replayed_per_step) and run.clock.offline:
            raise ConfigError(
                f"--ratio.{option} does not apply to --data.dataset, where --steps counts updates."
            )
        if replay is not None:
            ratio = self.updates_per_step or replay.updates_per_step
            if self.replayed_per_step:
                ratio = self.replayed_per_step / (replay.batch_size * (replay.length or 1))
            # As a fraction, since ten times the float 0.1 is less than one update.
            self._ratio = Fraction(ratio).limit_denominator(10**7)
            run.updates_per_step = ratio
        elif self.updates_per_step or self.replayed_per_step:
            raise ConfigError(
                f"--ratio.{option} needs replay, and {type(run.algorithm).__name__} learns from fresh "
                "rollouts. Set --data.rollout_steps, or PPO's --model.epochs and --model.batch_size."
            )

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Round, batch_idx: int
    ) -> None:
        if batch.rollout is not None:
            batch.updates, self._credit = divmod(self._credit + batch.earning_steps * self._ratio, 1)

    def state_dict(self) -> dict[str, Any]:
        return {"credit": str(self._credit)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._credit = Fraction(state_dict["credit"])
