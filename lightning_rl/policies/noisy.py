"""The base of policies whose actions tanh keeps inside finite bounds."""

import math
from typing import Any

import torch
from torch import Tensor

from lightning_rl.core.policy import Policy
from lightning_rl.errors import ConfigError
from lightning_rl.functional.tensors import Observation, State
from lightning_rl.spaces import Spaces


def bounds_refusal(spaces: Spaces) -> str | None:
    if not all(leaf.bounded.all() for leaf in spaces.action.leaves if leaf.kind != "discrete"):
        return "it needs finite action bounds. Use PPO, or give them with --data.action_bounds."
    return None


def squashing_refusal(spaces: Spaces) -> str | None:
    if spaces.choices:
        return f"it needs continuous actions. Use {'PPO or SAC' if spaces.continuous else 'PPO, DQN or SAC'}."
    return bounds_refusal(spaces)


class NoisyPolicy(Policy):
    """Explores with unit Gaussian noise whose successive values have correlation `noise_correlation`."""

    refusal = staticmethod(squashing_refusal)

    def __init__(self, spaces: Spaces, noise_correlation: float = 0.0, **options: Any) -> None:
        if reason := self.refusal(spaces):
            raise ConfigError(f"{type(self).__name__} cannot serve {spaces.action.space}: {reason}")
        super().__init__(spaces, **options)
        self.options["noise_correlation"] = noise_correlation
        self.correlation, self.size = noise_correlation * bool(spaces.continuous), spaces.continuous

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

    def act_randomly(self, obs: Observation, state: State, first: Tensor) -> tuple[Tensor, State]:
        noise, state = self.noise(state, first)
        action = torch.erf(noise / math.sqrt(2))  # Uniform, and as correlated as the noise.
        if self.spaces.choices:
            action = torch.cat([action, super().act_randomly(obs, state, first)[0][:, self.size :]], -1)
        return action, state
