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
    """Sets how many updates an algorithm with a replay buffer makes for each environment step.

    The steps of the warm-up do not count.

    Args:
        updates_per_step: The number of gradient updates for each environment step. Fractions carry over to
            later rounds. Default: the algorithm's.
        replayed_per_step: The same ratio in the unit of DreamerV3's paper: updates per step, times the number
            of steps in a batch. Set only one of the two. Default: as `updates_per_step` gives.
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
