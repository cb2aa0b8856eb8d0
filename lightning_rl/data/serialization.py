"""Numpy state inside checkpoints, which load with `weights_only=True` and so hold only tensors."""

from typing import Any

import numpy as np
import torch
from lightning_utilities import apply_to_collection
from torch import Tensor


def to_tensors(state: Any) -> Any:
    return apply_to_collection(state, np.ndarray, lambda array: torch.from_numpy(array.copy()))


def to_arrays(state: Any) -> Any:
    return apply_to_collection(state, Tensor, lambda tensor: tensor.cpu().numpy().copy())


def head(tensor: Tensor, rows: int) -> Tensor:
    """The first rows, with no copy. Saving a plain slice would write its whole storage."""
    return torch.from_numpy(tensor[:rows].cpu().numpy())
