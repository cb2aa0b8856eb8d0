"""The policy of value-based algorithms."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_rl.core.policy import Policy
from lightning_rl.errors import ConfigError
from lightning_rl.functional.distributions import forbid
from lightning_rl.functional.losses import dueling_q
from lightning_rl.functional.tensors import Observation, State
from lightning_rl.networks.encoders import DefaultEncoder
from lightning_rl.networks.mlp import MLP
from lightning_rl.spaces import MASK, Spaces

MAX_ACTIONS = 4096


def combinations_refusal(spaces: Spaces) -> str | None:
    if math.prod(spaces.choices) > MAX_ACTIONS:
        return f"it values every combination of choices, and there are over {MAX_ACTIONS:,}. Use PPO."
    return None


def greedy_refusal(spaces: Spaces) -> str | None:
    if spaces.continuous:
        return f"it needs discrete actions. Use {'PPO or SAC' if spaces.choices else 'SAC, TD3 or PPO'}."
    return combinations_refusal(spaces)


class QHead(nn.Module):
    def __init__(
        self, sizes: Sequence[int], actions: int, activation: str, dueling: bool, layer_norm: bool = False
    ) -> None:
        super().__init__()
        self.dueling = dueling
        self.mlp = MLP([*sizes, actions + dueling], activation, layer_norm=layer_norm)

    def forward(self, features: Tensor) -> Tensor:
        out = self.mlp(features)
        return dueling_q(out[:, :1], out[:, 1:]) if self.dueling else out


class GreedyPolicy(Policy):
    """An ε-greedy policy with one Q-value for each combination of the action's discrete choices.

    Args:
        spaces: The environment's `Spaces`, whose actions must be discrete.
        hidden: The widths of the hidden layers.
        activation: The activation function: `relu`, `tanh`, `elu` or `silu`.
        dueling: Use a dueling head, which splits Q into the state's value and the actions' advantages.
        layer_norm: Put a LayerNorm before each activation, in the built-in encoder too.
        options: The arguments of `Policy`. Pass the algorithm's `policy_options`.

    Attributes:
        head: The module from the features to the Q-values.
        epsilon: The probability of a random action. It is a tensor that starts at 1; set it with `fill_`.
    """

    epsilon: Tensor
    combinations: Tensor
    mask_columns: Tensor
    strides: Tensor

    def __init__(
        self,
        spaces: Spaces,
        hidden: Sequence[int],
        activation: str,
        dueling: bool,
        layer_norm: bool = False,
        **options: Any,
    ) -> None:
        if spaces.continuous:
            raise ConfigError(f"GreedyPolicy cannot serve {spaces.action.space}: it needs discrete actions.")
        normed = {"layer_norm": True} if layer_norm else {}
        options.setdefault("default_encoder", (DefaultEncoder, normed))
        super().__init__(spaces, **options)
        self.options |= {"hidden": hidden, "activation": activation, "dueling": dueling} | normed
        choices = spaces.choices
        table = torch.tensor(list(itertools.product(*map(range, choices))))
        offsets = torch.tensor([0, *itertools.accumulate(choices[:-1])])
        strides = torch.tensor([math.prod(choices[i + 1 :]) for i in range(len(choices))])
        self.register_buffer("epsilon", torch.tensor(1.0))
        self.register_buffer("combinations", table.float(), persistent=False)
        self.register_buffer("mask_columns", table + offsets, persistent=False)
        self.register_buffer("strides", strides, persistent=False)
        self.head = QHead([self.features, *hidden], len(table), activation, dueling, layer_norm)

    def index(self, action: Tensor) -> Tensor:
        """Return the column of the Q-values that belongs to each action, as [batch, 1].

        Args:
            action: A batch of flat actions.
        """
        return (action.long() * self.strides).sum(-1, keepdim=True)

    def allowed(self, values: Tensor, obs: Observation) -> Tensor:
        """Return the Q-values, with those of masked actions lowered so that they are never the largest.

        Args:
            values: The Q-values, as [batch, combinations].
            obs: The observations, from which any action mask is read.
        """
        return forbid(values, obs[MASK][:, self.mask_columns].all(-1) if self.spaces.masked else None)

    def decide(
        self, obs: Observation, state: State, first: Tensor, deterministic: bool
    ) -> tuple[Tensor, State]:
        values = self.head(self.encode(obs))
        if not deterministic:
            explore = torch.rand_like(values[:, :1]) < self.epsilon
            values = torch.where(explore, torch.rand_like(values), values)
        return self.combinations[self.allowed(values, obs).argmax(-1)], state
