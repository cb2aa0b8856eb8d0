"""What all exploration bonuses share: reward = coefficient × the environment's reward + bonus."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Protocol, cast

import numpy as np
import torch
from torch import Tensor

from lightning_rl.config.schema import NonNegative, check_options
from lightning_rl.core.algorithm import Algorithm
from lightning_rl.core.batches import Drawn, ReplayNeeds, Rollout, Transitions
from lightning_rl.core.extension import Extension
from lightning_rl.functional.losses import weighted_mean

#: Steps, for a discount of 1.
MAX_HORIZON = 1000
#: The fresh steps that the usual bonus is averaged over, where a round has too few.
USUAL_STEPS = 1000
#: A subclass supplies one of these at least.
PAYING = ("of_rollout", "of_transitions", "rewrite", "rewrite_drawn")


def forgone(mean: Tensor, gamma: float) -> Tensor:
    """What the usual bonus would have added up to after a termination.

    It is paid there. Else a positive bonus teaches an agent to avoid its goal, and a negative one to die.
    """
    return mean * gamma / max(1 - gamma, 1 / MAX_HORIZON)


class Unrolling(Protocol):
    def steps(self, rows: np.ndarray) -> tuple[Transitions, Tensor]:
        """The single steps within n-step rows, and the discount of each as [n, row]."""


class Bonus(Extension):
    """An `Extension` that adds a bonus to the rewards that an algorithm learns from.

    Logged returns stay the true ones. A subclass defines `of_rollout`. In a replay buffer, a step keeps the
    bonus that it got when it was collected, unless the subclass also defines `of_transitions`.

    Args:
        scale: A factor for the bonus, which the subclass applies in its own methods.
        reward_coef: The factor by which the environment's reward is multiplied; 0 leaves only the bonus.
    """

    def __init__(self, scale: NonNegative = 1.0, reward_coef: NonNegative = 1.0) -> None:
        super().__init__()
        check_options(Bonus, "explore", locals())
        self.scale, self.reward_coef = scale, reward_coef

    @classmethod
    def refusal(cls, algorithm: Algorithm) -> str | None:
        if algorithm.needs.replay is None and not hasattr(algorithm, "gamma"):
            return "it changes rewards, so it needs an algorithm that learns from them and has a `gamma`."
        replay, own = algorithm.needs.replay, {x for x in PAYING if getattr(cls, x) is not getattr(Bonus, x)}
        if not own or (own == {"of_transitions"} and (replay is None or replay.length)):
            return "it has no `of_rollout`, and only a replay of transitions can do without."
        return None

    def join_extensions(self, algorithm: Algorithm) -> None:
        """Join its extensions, with any others that this bonus needs."""
        algorithm.extensions["bonus"] = self

    def landmark_graph(self) -> tuple[Sequence[Sequence[float]], Iterable[tuple[int, int]]] | None:
        """For the coverage pictures: positions, and pairs of them that are joined."""
        return None

    def of_rollout(self, algorithm: Algorithm, rollout: Rollout) -> Tensor:
        """Return the bonus of each freshly collected step, as [time, environment].

        Args:
            algorithm: The algorithm that is being trained.
            rollout: The fresh `Rollout`.
        """
        raise NotImplementedError

    def of_transitions(self, algorithm: Algorithm, steps: Transitions) -> Tensor:
        """Return the current bonus of each step that is drawn from the replay buffer. It is optional.

        Args:
            algorithm: The algorithm that is being trained.
            steps: `Transitions` of one step each, even if the algorithm uses n-step returns.
        """
        raise NotImplementedError

    def _pays_when_drawn(self) -> bool:
        """Format 1's bonuses that served replay did so by overriding `rewrite`."""
        return any(getattr(type(self), x) is not getattr(Bonus, x) for x in ("of_transitions", "rewrite"))

    @property
    def rewrites_fresh(self) -> bool:  # type: ignore[override]
        return not self._pays_when_drawn() or self._replays_sequences()

    def _replays_sequences(self) -> bool:
        return bool(cast(ReplayNeeds, self.host_algorithm[0].needs.replay).length)

    def rewrite(self, algorithm: Algorithm, batch: Any) -> Any:
        bonus, mean = self._of_valid(algorithm, batch)
        return self._paid(batch, bonus, forgone(mean, cast(float, algorithm.gamma)))

    def rewrite_fresh(self, algorithm: Algorithm, rollout: Rollout) -> Rollout:
        (bonus, mean), steps = self._of_valid(algorithm, rollout), rollout.steps
        seen, usual = (
            min(self.carried_numbers.get("steps", 0) + steps, USUAL_STEPS),
            self.carried_numbers.get("usual", 0.0),
        )
        usual += (float(mean) - usual) * min(steps / max(seen, 1), 1)
        self.carried_numbers = {"steps": seen, "usual": usual}
        gamma = cast(ReplayNeeds, algorithm.needs.replay).gamma
        return self._paid(rollout, bonus, forgone(mean.new_tensor(usual), gamma))

    def _of_valid(self, algorithm: Algorithm, rollout: Rollout) -> tuple[Tensor, Tensor]:
        bonus = self.of_rollout(algorithm, rollout).detach() * rollout.valid
        algorithm.meter.add({"explore/bonus": (mean := weighted_mean(bonus, rollout.valid.float()))})
        return bonus, mean

    def _paid(self, rollout: Rollout, bonus: Tensor, at_end: Tensor) -> Rollout:
        return replace(
            rollout, reward=self.reward_coef * rollout.reward + (bonus + rollout.terminated * at_end)
        )

    def rewrite_drawn(self, algorithm: Algorithm, drawn: Drawn) -> Any:
        if self.rewrites_fresh:
            return drawn.batch
        if type(self).of_transitions is Bonus.of_transitions:
            return self.rewrite(algorithm, drawn.batch)
        batch, needs = drawn.batch, cast(ReplayNeeds, algorithm.needs.replay)
        steps, discounts = batch, torch.ones_like(batch.reward).unsqueeze(0)
        if needs.n_step > 1:
            # The batch has only a sum's two ends, and each step between them earns a bonus.
            steps, discounts = cast(Unrolling, drawn.source).steps(drawn.rows)
        obs, next_obs = steps.obs, steps.next_obs
        if algorithm.frame_stack > 1:
            stacked = [leaf.name for leaf in algorithm.policy.spaces.inputs]
            obs, next_obs = (
                {k: v[:, -1] if k in stacked else v for k, v in o.items()} for o in (obs, next_obs)
            )
        steps = steps._replace(obs=obs, next_obs=next_obs, weight=(discounts > 0).flatten().float())
        bonus = self.of_transitions(algorithm, steps).detach().view_as(discounts)
        algorithm.meter.add({"explore/bonus": (mean := bonus[0].mean())})
        bonus = bonus + (steps.discount == 0).view_as(bonus) * forgone(mean, needs.gamma)
        return batch._replace(reward=self.reward_coef * batch.reward + (discounts * bonus).sum(0))
