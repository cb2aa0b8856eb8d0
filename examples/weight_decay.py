"""An extension: `--extensions examples/weight_decay.py:WeightDecay`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_rl import Extension


class WeightDecay(Extension):
    """Adds the weights' squared norm to every loss.

    Args:
        strength: Multiplies it.
    """

    def __init__(self, strength: float = 1e-4) -> None:
        super().__init__()
        self.strength = strength

    def penalty(self, params: Sequence[Tensor]) -> Tensor:
        squares = torch.stack([param.square().sum() for param in params]).sum()
        self.log("decay/squared_norm", squares)
        return self.strength * squares
