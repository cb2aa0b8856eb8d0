"""State as checkpoints hold it, which is only as tensors, and as it travels to our own processes."""

import io
import pickle
from typing import Any

import numpy as np
import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn


def to_tensors(state: Any) -> Any:
    return apply_to_collection(state, np.ndarray, lambda array: torch.from_numpy(array.copy()))


def to_arrays(state: Any) -> Any:
    return apply_to_collection(state, Tensor, lambda tensor: tensor.cpu().numpy().copy())


def head(tensor: Tensor, rows: int) -> Tensor:
    """The first rows, with no copy. Saving a plain slice would write its whole storage."""
    return torch.from_numpy(tensor[:rows].cpu().numpy())


class _Packer(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        return (torch.from_numpy, (value.numpy(),)) if type(value) is Tensor else NotImplemented


def pack(message: Any) -> bytes:
    """With tensors as arrays. Their own pickling is slow, and shared memory is lost if the sender dies."""
    _Packer(buffer := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(message)
    return buffer.getvalue()


unpack = pickle.loads


def weights_of(module: nn.Module) -> list[Tensor]:
    """Copies of all its weights and buffers, also of those that a checkpoint leaves out."""
    return [part.detach().to("cpu", copy=True) for part in (*module.parameters(), *module.buffers())]


@torch.no_grad()
def load_weights(module: nn.Module, weights: list[Tensor]) -> None:
    for mine, theirs in zip((*module.parameters(), *module.buffers()), weights, strict=True):
        mine.copy_(theirs)
