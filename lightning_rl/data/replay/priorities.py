"""Prioritised sampling, by TorchRL's trees. Only a run that asks for it pays for importing them."""

import torch
from torch import Tensor
from torchrl.data import PrioritizedSampler, ReplayBuffer

from lightning_rl.backend.torchrl_internals import (
    empty_storage,
    read_priorities,
    set_cursor,
    write_priorities,
)
from lightning_rl.errors import ConfigError
from lightning_rl.functional.schedules import anneal

MIN_PRIORITY = 1e-6


class Priorities:
    """Of the rows of a ring. A new row gets the largest so far."""

    def __init__(self, capacity: int, alpha: float, beta: float, generator: torch.Generator) -> None:
        try:
            self._sampler = PrioritizedSampler(capacity, alpha, beta, MIN_PRIORITY, device="cpu")
        except RuntimeError as error:
            raise ConfigError(
                f"Prioritised replay needs TorchRL's C++ extension, which did not load with torch "
                f"{torch.__version__}. Install the versions in constraints.txt."
            ) from error
        # The buffer only counts rows, which the replay keeps itself.
        self._first_beta, self._storage = beta, empty_storage(torch.empty(capacity, 1, dtype=torch.bool))
        self._buffer = ReplayBuffer(storage=self._storage, sampler=self._sampler, generator=generator)

    def add(self, count: int) -> Tensor:
        """Returns the new rows."""
        return self._buffer.extend(torch.zeros(count, 1, dtype=torch.bool))

    def update(self, rows: Tensor, priorities: Tensor) -> None:
        # A NaN would wreck the tree before the loss check can name it.
        self._sampler.update_priority(rows, priorities.cpu().nan_to_num(1.0, 1.0))

    def anneal(self, progress: float) -> None:
        self._sampler.beta = anneal("linear", progress, self._first_beta, 1.0)

    def sample(self, count: int) -> tuple[Tensor, Tensor]:
        """Rows, and their importance weights."""
        rows, info = self._sampler.sample(self._storage, count)
        return rows, info["priority_weight"]

    def read(self) -> tuple[Tensor, float]:
        """Each row's as the trees hold it, and the largest."""
        return read_priorities(self._sampler, len(self._storage)), float(self._sampler.default_priority)

    def restore(self, priorities: Tensor, largest: float, next_row: int) -> None:
        self.add(len(priorities))
        set_cursor(self._buffer, next_row)
        write_priorities(self._sampler, priorities, largest)
