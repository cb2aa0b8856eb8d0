"""Prioritised sampling (Schaul et al., arXiv 1511.05952).

TorchRL's trees are a C++ extension that loads only with the torch release that it was built for.
"""

import numpy as np
import torch
from torch import Tensor

from lightning_rl.functional.schedules import anneal

MIN_PRIORITY = 1e-6
#: Each level costs a few NumPy calls, so the tree is wide: four levels cover a million rows.
BRANCHES = 32


class SumTree:
    """Draws rows in proportion to their weights, which start at 0."""

    def __init__(self, size: int) -> None:
        #: From the leaves up, each as [parent, child].
        self._levels: list[np.ndarray] = []
        while not self._levels or size > 1:
            size = -(-size // BRANCHES)
            self._levels.append(np.zeros((size, BRANCHES)))

    @property
    def weights(self) -> np.ndarray:
        return self._levels[0].ravel()

    def set(self, rows: np.ndarray, weights: np.ndarray) -> None:
        # Sums are made anew and never adjusted, so that a restored tree has the same bits.
        self.weights[rows] = weights
        for below, above in zip(self._levels, self._levels[1:], strict=False):
            rows = np.unique(rows // BRANCHES)
            above.ravel()[rows] = below[rows].sum(1)

    def draw(self, count: int, generator: torch.Generator) -> np.ndarray:
        # With a number of its own for each level, no rounding can lead to a row of weight 0.
        shares = torch.rand(len(self._levels), count, 1, generator=generator).numpy()
        rows = np.zeros(count, np.int64)
        for level, share in zip(reversed(self._levels), shares, strict=True):
            sums = level[rows].cumsum(1)
            rows = rows * BRANCHES + (sums > share * sums[:, -1:]).argmax(1)
        return rows


class Priorities:
    """Of the rows of a ring. A new row gets the largest so far."""

    def __init__(self, capacity: int, alpha: float, beta: float, generator: torch.Generator) -> None:
        self._tree, self._generator, self._largest = SumTree(capacity), generator, 1.0
        self._alpha, self._first_beta, self._beta = alpha, beta, beta

    def add(self, rows: np.ndarray) -> None:
        self._set(rows, np.array(self._largest))

    def update(self, rows: np.ndarray, priorities: Tensor) -> None:
        # An error counts by its size. A NaN would wreck the tree before the loss check can name it.
        finite = priorities.detach().cpu().double().abs().nan_to_num(1.0, 1.0).numpy().ravel()
        self._largest = max(self._largest, float(finite.max()))
        self._set(rows, finite)

    def _set(self, rows: np.ndarray, priorities: np.ndarray) -> None:
        # Rounded as a checkpoint holds them.
        self._tree.set(rows, ((priorities + MIN_PRIORITY) ** self._alpha).astype(np.float32))

    def anneal(self, progress: float) -> None:
        self._beta = anneal("linear", progress, self._first_beta, 1.0)

    def sample(self, count: int) -> tuple[Tensor, Tensor]:
        """Rows, and their importance weights up to a common factor."""
        rows = self._tree.draw(count, self._generator)
        return torch.from_numpy(rows), torch.from_numpy(self._tree.weights[rows] ** -self._beta)

    def read(self, count: int) -> tuple[Tensor, float]:
        """The first rows' priorities to the power α, and the largest before that power."""
        return torch.from_numpy(self._tree.weights[:count].astype(np.float32)), self._largest

    def restore(self, powers: Tensor, largest: float) -> None:
        self._tree.set(np.arange(len(powers)), powers.numpy())
        self._largest = largest
