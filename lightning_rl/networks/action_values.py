"""Twin critics for flat actions of any space."""

from collections.abc import Sequence

from torch import Tensor, nn

from lightning_rl.networks.actions import ActionInput
from lightning_rl.networks.mlp import Critics, follow, frozen_copy
from lightning_rl.spaces import Spaces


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
