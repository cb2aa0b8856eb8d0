"""The one ring buffer."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_rl.functional.tensors import each, head

#: The shape and type of a cell's value, by column. `Spaces.fields` is one.
Columns = Mapping[str, tuple[tuple[int, ...], np.typing.DTypeLike]]
Index = np.ndarray | int


def zeros(
    rows: int, shape: tuple[int, ...], dtype: np.typing.DTypeLike, device: torch.device | None
) -> Tensor:
    """Zeros, since gaps are saved too. NumPy's take memory only when they are written."""
    return torch.from_numpy(np.zeros((rows, *shape), dtype)).to(device)


class Ring:
    """The latest `rows` steps of `num_envs` streams. A step's `time` counts on past the wrap.

    Times and environments are integer arrays that broadcast, and values lead with that shape.
    """

    def __init__(
        self, columns: Columns, rows: int, num_envs: int, device: torch.device | None = None
    ) -> None:
        self.rows, self.num_envs, self.device = rows, num_envs, device
        self.columns = {name: zeros(rows * num_envs, *form, device) for name, form in columns.items()}

    def cell(self, time: Index, env: Index) -> Any:
        return time % self.rows * self.num_envs + env

    def _index(self, cells: np.ndarray) -> Tensor:
        return torch.from_numpy(cells.ravel().astype(np.int64, copy=False)).to(self.device)

    def write(self, time: Index, env: Index, values: Mapping[str, Tensor]) -> None:
        """No cell may be named twice."""
        index = self._index(cells := self.cell(time, env))
        for name, part in values.items():
            self.columns[name].index_copy_(0, index, part.flatten(0, cells.ndim - 1).to(self.columns[name]))

    def read(self, time: Index, env: Index, names: Iterable[str] | None = None) -> dict[str, Tensor]:
        index = self._index(cells := self.cell(time, env))
        found = {name: self.columns[name].index_select(0, index) for name in names or self.columns}
        return found if cells.ndim == 1 else each(lambda part: part.unflatten(0, cells.shape), found)

    def first_rows(self, rows: int) -> dict[str, Tensor]:
        """For a checkpoint: as [row, environment, ...], and with no copy."""
        rows = min(rows, self.rows)
        return each(
            lambda part: head(part, rows * self.num_envs).unflatten(0, (rows, self.num_envs)), self.columns
        )

    def load(self, saved: Mapping[str, Tensor]) -> None:
        for name, column in self.columns.items():
            column.view(-1)[: saved[name].numel()] = saved[name].reshape(-1)
