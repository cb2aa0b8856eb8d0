"""What can be added to an algorithm without changing it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import Tensor, nn

if TYPE_CHECKING:
    from lightning_rl.core.algorithm import Algorithm


class Extension(nn.Module):
    """A child module of an algorithm, put in its `extensions` before or during `setup`."""

    def refusal(self, algorithm: "Algorithm") -> str | None:
        """Why it cannot serve this algorithm, whose networks are built; None if it can."""
        return None

    def build(self, algorithm: "Algorithm") -> None:
        """Create whatever depends on the algorithm's networks."""

    def penalty(self, params: Sequence[Tensor]) -> Tensor | None:
        """A term to add to the loss of an optimiser that moves `params`. It may be compiled."""
        return None
