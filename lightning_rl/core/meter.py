"""Means of per-update metrics."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor


class Meter:
    """Averages metrics between logged points.

    It keeps them as tensors until the round ends, since reading one back stalls a GPU and slows a CPU.
    """

    def __init__(self) -> None:
        self._pending: dict[str, list[Tensor]] = {}
        self._totals: dict[str, tuple[float, int]] = {}
        self._prefix = ""

    @contextmanager
    def under(self, prefix: str) -> Iterator[None]:
        """For a while, put a prefix before the names that are added."""
        self._prefix = prefix
        try:
            yield
        finally:
            self._prefix = ""

    def add(self, metrics: Mapping[str, Tensor | float]) -> None:
        """Add values to the means that are logged next.

        Args:
            metrics: Scalar tensors or numbers, by name.
        """
        for name, value in metrics.items():
            if isinstance(value, Tensor):
                self._pending.setdefault(self._prefix + name, []).append(value)
            else:
                self._count(self._prefix + name, value, 1)

    def _count(self, name: str, total: float, count: int) -> None:
        earlier_total, earlier_count = self._totals.get(name, (0.0, 0))
        self._totals[name] = (earlier_total + total, earlier_count + count)

    def settle(self) -> dict[str, float]:
        """Fold in the round's tensors, and return their sums."""
        sums = {}
        for name, values in self._pending.items():
            sums[name] = (values[0] if len(values) == 1 else torch.stack(values).sum()).item()
            self._count(name, sums[name], len(values))
        self._pending = {}
        return sums

    def drain(self) -> dict[str, float]:
        """The means since the last call."""
        totals, self._totals = self._totals, {}
        return {name: total / count for name, (total, count) in totals.items()}

    def state_dict(self) -> dict[str, Any]:
        return dict(self._totals)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._totals = dict(state)
