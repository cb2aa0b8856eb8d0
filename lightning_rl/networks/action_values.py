"""Twin critics for flat actions of any space."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lightning_rl.networks.actions import ActionMap
from lightning_rl.networks.mlp import Critics, follow, frozen_copy
from lightning_rl.networks.stochastic import StochasticPolicy
from lightning_rl.spaces import Spaces


class ActionInput(nn.Module):
    """A flat action as a network reads it: numbers clipped as the environment gets them, choices one-hot."""

    low: Tensor
    high: Tensor
    column: Tensor
    option: Tensor

    def __init__(self, spaces: Spaces) -> None:
        super().__init__()
        self.continuous, self.size = spaces.continuous, spaces.continuous + sum(spaces.choices)
        low, high = ActionMap(spaces).limits()
        column = torch.tensor(
            [at for at, count in enumerate(spaces.choices, self.continuous) for _ in range(count)]
        )
        option = torch.tensor([index for count in spaces.choices for index in range(count)])
        for name, value in {"low": low, "high": high, "column": column, "option": option}.items():
            self.register_buffer(name, value, persistent=False)

    def forward(self, action: Tensor) -> Tensor:
        numbers = action[..., : self.continuous].clamp(self.low, self.high)
        if self.size == self.continuous:
            return numbers
        return torch.cat([numbers, (action.index_select(-1, self.column) == self.option).float()], -1)


class ActionValues(nn.Module):
    """Two Q(s, a) and their slow copies."""

    def __init__(self, spaces: Spaces, features: int, hidden: Sequence[int], activation: str) -> None:
        super().__init__()
        self.action_input = ActionInput(spaces)
        self.learned = Critics(2, features + self.action_input.size, hidden, activation)
        self.slow = frozen_copy(self.learned)

    def forward(self, features: Tensor, action: Tensor) -> Tensor:
        """As [critic, batch]."""
        return self.learned(features, self.action_input(action))

    def target(self, features: Tensor, action: Tensor) -> Tensor:
        """The lesser of the slow copies."""
        return self.slow(features, self.action_input(action)).amin(0)

    def follow(self, tau: float) -> None:
        follow(self.slow, self.learned, tau)


def actor_parameters(policy: StochasticPolicy) -> list[nn.Parameter]:
    """What an actor's loss trains where the critics train the encoder."""
    return [*policy.head.parameters(), *policy.parameters(recurse=False)]
