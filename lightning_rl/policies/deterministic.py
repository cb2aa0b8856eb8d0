"""The policy of TD3."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from lightning_rl.functional.tensors import Observation, State
from lightning_rl.networks.mlp import MLP
from lightning_rl.policies.noisy import NoisyPolicy
from lightning_rl.spaces import Spaces


class DeterministicPolicy(NoisyPolicy):
    """A policy for bounded continuous actions, a = tanh(head(features)), that explores with Gaussian noise.

    Args:
        spaces: The environment's `Spaces`.
        hidden: The widths of the hidden layers.
        activation: The activation function: `relu`, `tanh`, `elu` or `silu`.
        exploration_noise: The standard deviation of the noise, in units where the action bounds are ±1.
        options: The arguments of `Policy`. Pass the algorithm's `policy_options`.

    Attributes:
        head: The `MLP` from the features to the action before tanh.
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
