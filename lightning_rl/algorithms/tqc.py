"""Truncated quantile critics (Kuznetsov et al., arXiv 2005.04269)."""

from typing import Annotated, Any

from torch import Tensor

from lightning_rl.algorithms.sac import CHOICE_ENTROPY, SAC
from lightning_rl.algorithms.soft import Tried
from lightning_rl.config.schema import between, check_options
from lightning_rl.core.batches import Transitions
from lightning_rl.errors import ConfigError
from lightning_rl.functional.losses import quantile_huber_loss, td_target
from lightning_rl.policies.noisy import squashing_refusal
from lightning_rl.spaces import Spaces


class TQC(SAC):
    """SAC with critics that learn quantiles of the return, for continuous actions with finite bounds.

    A target pools the quantiles of all critics and drops the highest, instead of taking a minimum.

    Args:
        quantiles: The number of quantiles that each critic predicts.
        dropped: The number of highest quantiles that are dropped from the target, per critic. A larger number
            makes the values more pessimistic.
    """

    fixed_options = SAC.fixed_options | {"quantiles"}

    def __init__(
        self,
        quantiles: Annotated[int, between(1, 1000)] = 25,
        dropped: Annotated[int, between(0, 999)] = 2,
        **kwargs: Any,
    ) -> None:
        # With a value given here, it is no option.
        super().__init__(choice_entropy=CHOICE_ENTROPY, **kwargs)
        check_options(TQC, "model", locals())
        if dropped >= quantiles:
            raise ConfigError(
                f"--model.dropped is {dropped}, which leaves none of {quantiles} --model.quantiles."
            )
        self.quantiles, self.kept = quantiles, (quantiles - dropped) * self._critic_count

    @classmethod
    def refusal(cls, spaces: Spaces) -> str | None:
        return squashing_refusal(spaces)

    def _critic_outputs(self) -> int:
        return self.quantiles

    def _target(self, batch: Transitions, next_features: Tensor, tried: Tried) -> Tensor:
        pooled = self.target_critics(next_features, tried.numbers).transpose(0, 1).flatten(1)
        lowest = pooled.sort().values[:, : self.kept] + self._bonus(tried).unsqueeze(-1)
        return td_target(self.scale(batch.reward).unsqueeze(-1), batch.discount.unsqueeze(-1), lowest)

    def _critic_loss(self, q: Tensor, target: Tensor) -> Tensor:
        return quantile_huber_loss(q, target).mean()

    def _value(self, features: Tensor, tried: Tried) -> Tensor:
        return self.critics(features, tried.numbers).mean((0, -1))
