"""Tensors in dicts and tuples, which is how observations, states and batches hold them."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar, cast

import numpy as np
import torch
from lightning_utilities import apply_to_collection
from torch import Tensor

#: An observation's arrays by the names of `Spaces.fields`.
Observation = dict[str, Tensor]
#: What a policy carries between steps, each with one row per environment.
State = dict[str, Tensor]
T = TypeVar("T")


def each(function: Callable[..., Tensor], first: T, *others: T) -> T:
    """Apply a function to every tensor of a batch, or to the matching tensors of several."""
    trees: tuple[Any, ...] = (first, *others)
    if isinstance(first, dict):
        return cast(T, {name: each(function, *(tree[name] for tree in trees)) for name in first})
    if isinstance(first, tuple):
        return _like(first, [each(function, *parts) for parts in zip(*trees, strict=True)])
    return cast(T, function(*trees)) if isinstance(first, Tensor) else first


def split_rows(batch: T, size: int) -> Iterable[T]:
    """A batch as smaller ones, without copying."""
    if isinstance(batch, dict | tuple):
        parts = batch.values() if isinstance(batch, dict) else batch
        return (_like(batch, chunk) for chunk in zip(*(split_rows(x, size) for x in parts), strict=False))
    return cast(Iterable[T], batch.split(size)) if isinstance(batch, Tensor) else itertools.repeat(batch)


def _like(model: Any, parts: Iterable[object]) -> Any:
    if isinstance(model, dict):
        return dict(zip(model, parts, strict=True))
    return tuple(parts) if type(model) is tuple else type(model)(*parts)


def stack(steps: Sequence[Any]) -> Any:
    """Tensors, or dicts of them, along a new first axis."""
    if isinstance(steps[0], dict):
        return {name: torch.stack([step[name] for step in steps]) for name in steps[0]}
    return torch.stack(list(steps))


def move(batch: T, device: torch.device | str) -> T:
    return each(lambda part: part.to(device), batch)


def merge_steps(batch: T) -> T:
    """From [time, environment, ...] to one row a step."""
    return each(lambda part: part.flatten(0, 1), batch)


def rows(flag: Tensor, like: Tensor) -> Tensor:
    """A per-row flag, shaped to broadcast against `like`."""
    return flag.reshape(-1, *[1] * (like.dim() - 1))


def to_tensors(state: Any) -> Any:
    """For a checkpoint, which holds no arrays."""
    return apply_to_collection(state, np.ndarray, lambda array: torch.from_numpy(array.copy()))


def to_arrays(state: Any) -> Any:
    return apply_to_collection(state, Tensor, lambda tensor: tensor.cpu().numpy().copy())


def head(tensor: Tensor, rows: int) -> Tensor:
    """The first rows, with no copy. Saving a plain slice would write its whole storage."""
    return torch.from_numpy(tensor[:rows].cpu().numpy())


def torch_dtype(dtype: np.typing.DTypeLike) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype)).dtype
