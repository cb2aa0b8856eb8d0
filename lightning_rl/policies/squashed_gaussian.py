"""The policy of SAC."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_rl.functional.distributions import MixedDistribution
from lightning_rl.functional.tensors import Observation, State
from lightning_rl.networks.mlp import MLP
from lightning_rl.policies.noisy import NoisyPolicy
from lightning_rl.spaces import Spaces

LOG_STD_RANGE = (-20.0, 2.0)


class SquashedGaussianPolicy(NoisyPolicy):
    """a = tanh(μ(s) + σ(s) ε), for bounded continuous actions. The arguments are as for `GreedyPolicy`."""

    def __init__(self, spaces: Spaces, hidden: Sequence[int], activation: str, **options: Any) -> None:
        super().__init__(spaces, **options)
        self.options |= {"hidden": hidden, "activation": activation}
        self.head = MLP([self.features, *hidden, 2 * self.size], activation)

    def gaussian(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and log standard deviation of the action before tanh."""
        mean, log_std = self.head(features).chunk(2, -1)
        return mean, log_std.clamp(*LOG_STD_RANGE)

    def action_distribution(self, obs: Observation) -> MixedDistribution:
        """Of the action before tanh, which has no weights."""
        return MixedDistribution(torch.cat(self.gaussian(self.encode(obs)), -1), self.size, [])

    def decide(
        self, obs: Observation, state: State, first: Tensor, deterministic: bool
    ) -> tuple[Tensor, State]:
        mean, log_std = self.gaussian(self.encode(obs))
        if deterministic:
            return mean.tanh(), state
        noise, state = self.noise(state, first)
        return (mean + log_std.exp() * noise).tanh(), state
