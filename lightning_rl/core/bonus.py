"""What all exploration bonuses share: reward = coefficient × the environment's reward + bonus."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, cast

from torch import Tensor

from lightning_rl.config.schema import NonNegative, check_options
from lightning_rl.core.algorithm import Algorithm
from lightning_rl.core.batches import Rollout
from lightning_rl.core.extension import Extension
from lightning_rl.functional.losses import weighted_mean

#: Steps, for a discount of 1.
MAX_HORIZON = 1000


def forgone(mean: Tensor, gamma: float) -> Tensor:
    """What the usual bonus would have added up to after a termination.

    It is paid there. Else a positive bonus teaches an agent to avoid its goal, and a negative one to die.
    """
    return mean * gamma / max(1 - gamma, 1 / MAX_HORIZON)


class Bonus(Extension):
    """Rewrites the rewards that an algorithm learns from. Logged returns and replay keep the true ones. A
    subclass supplies `of_rollout`, and serves algorithms that learn from fresh rollouts and have a `gamma`.

    Args:
        scale: Multiplies the bonus.
        reward_coef: Multiplies the environment's reward; 0 leaves only the bonus.
    """

    def __init__(self, scale: NonNegative = 1.0, reward_coef: NonNegative = 1.0) -> None:
        super().__init__()
        check_options(Bonus, "explore", locals())
        self.scale, self.reward_coef = scale, reward_coef

    @classmethod
    def refusal(cls, algorithm: Algorithm) -> str | None:
        if algorithm.needs.replay is not None:
            return "it pays for whole fresh rollouts, and not for replay. Use PPO, or the icm or rnd bonus."
        if not hasattr(algorithm, "gamma"):
            return "it changes rewards, so it needs an algorithm that learns from them and has a `gamma`."
        return None

    def join_extensions(self, algorithm: Algorithm) -> None:
        """Join its extensions, with any others that this bonus needs."""
        algorithm.extensions["bonus"] = self

    def landmark_graph(self) -> tuple[Sequence[Sequence[float]], Iterable[tuple[int, int]]] | None:
        """For the coverage pictures: positions, and pairs of them that are joined."""
        return None

    def of_rollout(self, algorithm: Algorithm, rollout: Rollout) -> Tensor:
        """The bonus of each fresh step, as [time, environment]."""
        raise NotImplementedError

    def rewrite(self, algorithm: Algorithm, batch: Any) -> Any:
        bonus = self.of_rollout(algorithm, batch) * batch.valid
        mean = weighted_mean(bonus, batch.valid.float())
        algorithm.meter.add({"explore/bonus": mean})
        bonus = bonus + batch.terminated * forgone(mean, cast(float, algorithm.gamma))
        return replace(batch, reward=self.reward_coef * batch.reward + bonus)
