"""The policies of off-policy actor-critics, whose actions tanh keeps inside finite bounds."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_rl.core.batches import Observation, State
from lightning_rl.errors import ConfigError
from lightning_rl.functional.distributions import MixedDistribution
from lightning_rl.networks.mlp import MLP
from lightning_rl.networks.policy import Policy
from lightning_rl.spaces import Spaces

LOG_STD_RANGE = (-20.0, 2.0)


def squashing_refusal(spaces: Spaces) -> str | None:
    if spaces.choices:
        return f"it needs continuous actions. Use {'PPO' if spaces.continuous else 'PPO or DQN'}."
    if not all(leaf.bounded.all() for leaf in spaces.action.leaves):
        return "it needs finite action bounds. Use PPO."
    return None


class _NoisyPolicy(Policy):
    """Explores with unit Gaussian noise whose successive values have correlation `noise_correlation`."""

    def __init__(self, spaces: Spaces, noise_correlation: float = 0.0, **options: Any) -> None:
        if reason := squashing_refusal(spaces):
            raise ConfigError(f"{type(self).__name__} cannot serve {spaces.action.space}: {reason}")
        super().__init__(spaces, **options)
        self.options["noise_correlation"] = noise_correlation
        self.correlation, self.size = noise_correlation, spaces.continuous

    def initial_state(self, batch: int) -> State:
        state = super().initial_state(batch)
        if self.correlation:
            state["noise"] = torch.zeros(batch, self.size, device=self.device)
        return state

    def noise(self, state: State, first: Tensor) -> tuple[Tensor, State]:
        fresh = torch.randn(len(first), self.size, device=first.device)
        if not self.correlation:
            return fresh, state
        drifted = self.correlation * state["noise"] + math.sqrt(1 - self.correlation**2) * fresh
        noise = torch.where(first.unsqueeze(-1), fresh, drifted)
        return noise, state | {"noise": noise}

    def wander(self, obs: Observation, state: State, first: Tensor) -> tuple[Tensor, State]:
        noise, state = self.noise(state, first)
        return torch.erf(noise / math.sqrt(2)), state  # Uniform, and as correlated as the noise.


class SquashedGaussianPolicy(_NoisyPolicy):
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


class DeterministicPolicy(_NoisyPolicy):
    """a = tanh(head(features)), for bounded continuous actions. When exploring, it adds Gaussian noise of
    spread `exploration_noise`. The other arguments are as for `GreedyPolicy`.
    """

    def __init__(
        self, spaces: Spaces, hidden: Sequence[int], activation: str, exploration_noise: float, **options: Any
    ) -> None:
        super().__init__(spaces, **options)
        self.options |= {"hidden": hidden, "activation": activation, "exploration_noise": exploration_noise}
        self.exploration_noise = exploration_noise
        self.head = MLP([self.features, *hidden, self.size], activation)

    def decide(
        self, obs: Observation, state: State, first: Tensor, deterministic: bool
    ) -> tuple[Tensor, State]:
        action = self.head(self.encode(obs)).tanh()
        if deterministic:
            return action, state
        noise, state = self.noise(state, first)
        return (action + self.exploration_noise * noise).clamp(-1, 1), state
