"""Jobs, results and weights as they travel to our own processes."""

import io
import pickle
from typing import Any

import torch
from torch import Tensor, nn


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
