"""The policy of SAC."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_rl.functional.distributions import MixedDistribution, forbid, group_choices, sample_choices
from lightning_rl.functional.tensors import Observation, State
from lightning_rl.networks.mlp import MLP
from lightning_rl.policies.noisy import NoisyPolicy, bounds_refusal
from lightning_rl.spaces import MASK, Spaces

LOG_STD_RANGE = (-20.0, 2.0)


class SquashedGaussianPolicy(NoisyPolicy):
    """SAC's policy, which gives bounded continuous actions as a = tanh(μ(s) + σ(s) ε).

    Each discrete choice has a categorical distribution.

    Args:
        spaces: The environment's `Spaces`.
        hidden: The widths of the hidden layers.
        activation: The activation function: `relu`, `tanh`, `elu` or `silu`.
        options: The arguments of `Policy`. Pass the algorithm's `policy_options`.

    Attributes:
        head: The `MLP` from the features to the means, the log standard deviations and the logits.
    """

    refusal = staticmethod(bounds_refusal)

    def __init__(self, spaces: Spaces, hidden: Sequence[int], activation: str, **options: Any) -> None:
        super().__init__(spaces, **options)
        self.options |= {"hidden": hidden, "activation": activation}
        self.head = MLP([self.features, *hidden, 2 * self.size + sum(spaces.choices)], activation)

    def gaussian(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and the log standard deviation of the continuous actions before tanh.

        Args:
            features: A batch of features from `encode`.
        """
        return self.read(self.head(features))

    def read(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """`gaussian`, from the head's outputs."""
        mean, log_std = outputs[..., : self.size], outputs[..., self.size : 2 * self.size]
        return mean, log_std.clamp(*LOG_STD_RANGE)

    def logits(self, features: Tensor, obs: Observation) -> Tensor:
        """Of the choices that `obs` allows."""
        return forbid(self.head(features)[..., 2 * self.size :], obs[MASK] if self.spaces.masked else None)

    def action_distribution(self, obs: Observation) -> MixedDistribution:
        """Of the action before tanh, which has no weights."""
        params = [*self.gaussian(features := self.encode(obs))]
        if self.spaces.choices:
            params.append(self.logits(features, obs))
        return MixedDistribution(torch.cat(params, -1), self.size, self.spaces.choices)

    def decide(
        self, obs: Observation, state: State, first: Tensor, deterministic: bool
    ) -> tuple[Tensor, State]:
        features, parts = self.encode(obs), []
        if self.size:
            mean, log_std = self.gaussian(features)
            if not deterministic:
                noise, state = self.noise(state, first)
                mean = mean + log_std.exp() * noise
            parts.append(mean.tanh())
        if choices := self.spaces.choices:
            logits = group_choices(self.logits(features, obs), choices)
            parts.append((logits.argmax(-1) if deterministic else sample_choices(logits)).float())
        return (parts[0] if len(parts) == 1 else torch.cat(parts, -1)), state
