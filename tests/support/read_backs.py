"""What crosses between the host and a CUDA device, real or pretended."""

import sys
from typing import NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_rl.backend.compilation import Compiled

#: They give Python a tensor's values.
TO_PYTHON = {"item", "tolist", "numpy", "equal", "allclose", "is_nonzero", "__contains__"}
TO_PYTHON |= {"__bool__", "__int__", "__float__", "__index__", "__format__", "__repr__"}
#: The shape of their result depends on the values, so the host waits for its length.
SIZED_BY_VALUES = {"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount"}
COPYING = {"cpu", "to", "type_as", "copy_", "tensor", "as_tensor", "asarray", "new_tensor"}


def tensors_in(value):
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, list | tuple | dict):
        parts = value.values() if isinstance(value, dict) else value
        return [tensor for part in parts for tensor in tensors_in(part)]
    return []


class ReadBack(NamedTuple):
    #: The innermost line of the package, or else of the caller.
    where: str
    dtype: torch.dtype
    size: int


class ReadBacks(TorchFunctionMode):
    """Notes each call that makes the host wait for the device. It cannot see into a compiled graph."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        result = func(*args, **kwargs)
        for tensor in _read(name, args, kwargs, result):
            self.seen.append(ReadBack(_caller(), tensor.dtype, tensor.numel()))
        return result


def _read(name, args, kwargs, result):
    """What crossed to the host in this call."""
    length = [torch.tensor(0)] if name in SIZED_BY_VALUES or name == "where" else []
    if name in TO_PYTHON:
        return _on_device(args)[:1]
    if name in SIZED_BY_VALUES or (name == "where" and len(args) + len(kwargs) == 1):
        return length * bool(_on_device(args))
    if name == "repeat_interleave" and "output_size" not in kwargs:
        return _on_device([args[1:], kwargs])
    if name in COPYING:
        return [] if result.is_cuda else _on_device(args[1:] if name in ("copy_", "new_tensor") else args[:1])
    if name not in ("__getitem__", "__setitem__"):
        return []
    if name == "__setitem__" and not args[0].is_cuda:
        return _on_device(args[1:])
    indices = _on_device(args[1])
    fills = name == "__setitem__" and len(indices) == 1 and not isinstance(args[2], Tensor)
    masks = [torch.tensor(0) for index in indices if index.dtype == torch.bool and not fills]
    return masks + [index for index in indices if index.dtype != torch.bool and not index.dim()]


def _on_device(value):
    return [tensor for tensor in tensors_in(value) if tensor.is_cuda]


def _caller():
    frame = first = sys._getframe(2)
    while frame and not frame.f_globals.get("__name__", "").startswith("lightning_rl."):
        frame = frame.f_back
    frame = frame or first
    return f"{frame.f_globals['__name__']}:{frame.f_lineno}"


class OnlyOnDevice(TorchFunctionMode):
    """The rule of a CUDA graph, which replays only the device's kernels: no tensor may be on the host."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        name = getattr(func, "__name__", "")
        if name != "__get__" and not all(x.is_cuda for x in tensors_in([args, kwargs, result])):
            raise AssertionError(f"{name} at {_caller()} has a tensor on the host.")
        return result


def as_if_captured():
    """A context in which `Compiled` runs its function eagerly, and fails if no CUDA graph could hold it."""

    def call(compiled, *args):
        assert all(x.is_cuda for x in tensors_in(args)), "An input of a graph is on the host."
        with ReadBacks() as read, OnlyOnDevice():
            result = compiled._function(*args)
        assert not read.seen, f"A graph cannot read back: {read.seen}"
        return result

    return mock.patch.object(Compiled, "__call__", call)
