"""What the learners of one run share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor
from torch import distributed as dist

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """The learner processes of a distributed run, as one of them sees them.

    Every rank must make the same calls in the same order. With a single rank, the calls cost nothing.

    Attributes:
        rank: The index of this process, from 0.
        size: The number of ranks.
    """

    rank: int = 0
    size: int = 1

    def mean(self, value: Tensor) -> Tensor:
        """Return the mean of a tensor over all ranks, with no gradient. It can be part of a compiled update.

        Args:
            value: This rank's tensor.
        """
        if self.size == 1:
            return value
        from torch.distributed import _functional_collectives as collectives

        assert dist.group.WORLD is not None
        total = collectives.all_reduce(value.detach(), "sum", dist.group.WORLD)
        return collectives.wait_tensor(total) / self.size

    def mean_each(self, values: Sequence[Tensor]) -> Sequence[Tensor]:
        """`mean` of each, in one exchange."""
        if self.size == 1 or not values:
            return values
        flat = self.mean(torch.cat([value.flatten() for value in values]))
        parts = flat.split([value.numel() for value in values])
        return [part.view(value.shape) for part, value in zip(parts, values, strict=True)]

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in their order. Anything that pickles."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def gather_at_first(self, value: T) -> list[T]:
        """As `gather` on rank 0. The others are spared the copies, and get an empty list."""
        values = [value] * self.size if self.rank == 0 else []
        if self.size > 1:
            dist.gather_object(value, values or None)
        return values

    def any(self, flag: bool) -> bool:
        return any(self.gather(flag)) if self.size > 1 else flag


ALONE = Ranks()
