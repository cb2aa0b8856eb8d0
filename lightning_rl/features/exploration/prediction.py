"""Bonuses that pay for a learned model's error."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from lightning_rl.backend.compilation import Compiled
from lightning_rl.config.schema import Count, Positive, check_options
from lightning_rl.core.adam import Adam
from lightning_rl.core.algorithm import Algorithm, Metrics
from lightning_rl.core.batches import Rollout, Transitions
from lightning_rl.core.bonus import Bonus
from lightning_rl.functional.losses import weighted_mean
from lightning_rl.functional.tensors import Observation, each, merge_steps
from lightning_rl.networks.encoders import ENCODED_AT_ONCE

#: Fresh steps per update of a bonus's own networks.
MINIBATCH = 256


class PredictionBonus(Bonus):
    """A bonus from a model's error on single steps. The model learns from each step after paying for it.

    Args:
        lr: Adam's learning rate.
        hidden: Layer widths.
        features: The size of an observation's embedding.
    """

    def __init__(
        self, lr: Positive = 1e-3, hidden: Sequence[Count] = (128,), features: Count = 32, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        check_options(PredictionBonus, "explore", locals())
        self.lr, self.hidden, self.features = lr, hidden, features

    # What a subclass supplies, besides `build`.

    def assess(
        self, obs: Observation, action: Tensor, next_obs: Observation
    ) -> tuple[Tensor, Tensor, Metrics]:
        """Each step's error, its loss, and the loss's parts by their metrics' names."""
        raise NotImplementedError

    def pay(self, algorithm: Algorithm, error: Tensor) -> Tensor:
        """The bonuses for a batch's errors."""
        raise NotImplementedError

    def watch(self, algorithm: Algorithm, obs: Observation) -> None:
        """Update the inputs' statistics from fresh observations."""
        raise NotImplementedError

    @classmethod
    def refusal(cls, algorithm: Algorithm) -> str | None:
        if (replay := algorithm.needs.replay) is None:
            return super().refusal(algorithm)
        if replay.length:
            return "it rewrites transitions, not sequences. Use PPO, DQN, SAC or TD3."
        return None

    def configure_optimizers(self) -> Sequence[Adam]:
        self._step: Callable[..., Metrics] | None = None
        return [Adam(self.parameters(), self.lr)]

    def observe(self, algorithm: Algorithm, rollout: Rollout) -> None:
        if algorithm.needs.replay is not None:  # `of_rollout` cannot wait for this hook.
            self.watch(algorithm, merge_steps(rollout.next_obs))

    def _update(self, algorithm: Algorithm, weight: Tensor, *steps: Any) -> Metrics:
        error, loss, parts = self.assess(*steps)
        algorithm.minimize(weighted_mean(loss, weight), self.optimizers[0])
        means = {name: weighted_mean(part.detach(), weight) for name, part in parts.items()}
        return means | {"error": error.detach()}

    def _learn(self, algorithm: Algorithm, weight: Tensor, *steps: Any) -> Tensor:
        """One update. Returns the errors from before it."""
        if self._step is None:
            step = functools.partial(self._update, algorithm)
            self._step = Compiled(step, "the bonus") if algorithm.compile_update else step
        results = self._step(weight, *steps)
        error = results.pop("error")
        algorithm.meter.add(results)
        return error

    def of_rollout(self, algorithm: Algorithm, rollout: Rollout) -> Tensor:
        steps = merge_steps((rollout.obs, rollout.action, rollout.next_obs))
        weight = rollout.valid.flatten().float()

        def take(rows: Tensor) -> tuple[Observation, Tensor, Observation]:
            return each(lambda part: part[rows], steps)

        self.watch(algorithm, steps[2])
        order = torch.arange(len(weight), device=weight.device)
        with torch.no_grad():
            error = torch.cat([self.assess(*take(rows))[0] for rows in order.split(ENCODED_AT_ONCE)])
        for rows in torch.randperm(len(weight), device=weight.device).split(MINIBATCH):
            self._learn(algorithm, weight[rows], *take(rows))
        return self.pay(algorithm, error).view_as(rollout.reward)

    def of_transitions(self, algorithm: Algorithm, steps: Transitions) -> Tensor:
        weight = cast(Tensor, steps.weight)
        return self.pay(algorithm, self._learn(algorithm, weight, steps.obs, steps.action, steps.next_obs))
