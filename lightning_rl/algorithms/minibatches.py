"""A rollout as shuffled minibatches: of single steps, or of sequences for a policy with a memory."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_rl.functional.tensors import each, merge_steps, split_rows
from lightning_rl.policies.stochastic import StochasticPolicy

#: Has `obs` and `weight`; and for a policy with a memory, `memory` and `first`.
Batch = dict[str, Any]


def shuffled(data: Batch, epochs: int, size: int, length: int, count: int | None = None) -> Iterator[Batch]:
    """Every epoch's minibatches of [time, environment, ...] data: `count` of them, or else of `size` steps.

    All have one size. With a memory, their rows are sequences of `length` steps.
    """
    if "memory" in data:
        length = min(length, len(data["weight"]))
        data, size = _cut_sequences(data, length), max(size // length, 1)
    else:
        data = merge_steps(data)
    total, device = len(data["weight"]), data["weight"].device
    size = math.ceil(total / count) if count else min(size, total)
    for _ in range(epochs):
        order = torch.randperm(total, device=device)
        order = torch.cat([order, order[: -total % size]])
        yield from split_rows(each(partial(torch.index_select, dim=0, index=order), data), size)


def unroll(policy: StochasticPolicy, batch: Batch) -> tuple[Tensor, Batch]:
    """Features through the memory of [sequence, time, ...] data, and that data as single steps."""
    steps = merge_steps(batch)
    features = policy.encode(steps["obs"])
    by_time = features.unflatten(0, batch["first"].shape).transpose(0, 1)
    memory = policy.unroll(by_time, batch["memory"][:, 0], batch["first"].T)
    return torch.cat([features, memory.transpose(0, 1).flatten(0, 1)], -1), steps


def _cut_sequences(data: Batch, length: int) -> Batch:
    """[time, environment, ...] as [sequence, length, ...]; the padding at the end has weight 0."""
    steps = len(data["weight"])
    time = torch.arange(steps + -steps % length, device=data["weight"].device)
    data = each(lambda part: part[time.clamp(max=steps - 1)], data)
    data["weight"][steps:] = 0
    return each(lambda part: part.unflatten(0, (-1, length)).transpose(1, 2).flatten(0, 1), data)
