"""Large batches in blocks whose activations stay in a CPU's cache.

A layer's output for 25,000 rows does not, so each operation on it waits for main memory.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from lightning_rl.backend.kernels import add_each
from lightning_rl.functional.tensors import split_rows

BLOCK_ROWS = 2048
Batch = dict[str, Any]
Results = dict[str, Tensor]


def pays(rows: int, device: torch.device) -> bool:
    return rows >= 4 * BLOCK_ROWS and device.type == "cpu"


def blocks_of(batch: Batch, rows: int) -> Iterable[Batch]:
    """Of one size if a size near `BLOCK_ROWS` allows, since each size is compiled apart."""
    least = math.ceil(rows / BLOCK_ROWS)
    count = next((count for count in range(least, 2 * least) if rows % count == 0), least)
    return split_rows(batch, math.ceil(rows / count))


def joined(function: Callable[[Batch], Results], batch: Batch, rows: int) -> Results:
    """For a function with a result for each row."""
    parts = list(map(function, blocks_of(batch, rows)))
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def summed(function: Callable[[Batch], Results], batch: Batch, rows: int) -> Results:
    """For a function whose results are sums over rows."""
    parts = map(function, blocks_of(batch, rows))
    totals = {name: value.clone() for name, value in next(parts).items()}  # Autograd shares equal ones.
    for part in parts:
        add_each(list(totals.values()), list(part.values()))
    return totals
