"""Flat actions as the environment gets them, and as a network reads them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_rl.spaces import Leaf, Spaces


def _torch_dtype(leaf: Leaf) -> torch.dtype:
    return torch.from_numpy(np.empty(0, leaf.dtype)).dtype


class _BoxAction(nn.Module):
    """Stretches [−1, 1] over finite bounds; where one is infinite, only shifts into range. Then clips."""

    centre: Tensor
    radius: Tensor
    low: Tensor
    high: Tensor

    def __init__(self, leaf: Leaf, start: int) -> None:
        super().__init__()
        self.columns, self.shape, self.dtype = slice(start, start + leaf.size), leaf.shape, _torch_dtype(leaf)
        low = leaf.low.astype(float).ravel()
        high = leaf.high.astype(float).ravel()
        bounded = leaf.bounded.ravel()
        self.integer = leaf.dtype.kind != "f"
        if self.integer:  # The largest 64-bit integers round up as doubles, and would overflow.
            low, high = low.clip(min=-(2.0**62)), high.clip(max=2.0**62)
        finite_low, finite_high = np.where(bounded, low, -1), np.where(bounded, high, 1)
        centre = np.where(bounded, (finite_low + finite_high) / 2, np.clip(0, low, high))
        # Half a unit more, so that rounding gives the end values their full share.
        radius = (finite_high - finite_low) / 2 + 0.5 * self.integer
        for name, value in {"centre": centre, "radius": radius, "low": low, "high": high}.items():
            self.register_buffer(name, torch.from_numpy(value), persistent=False)

    def forward(self, flat: Tensor) -> Tensor:
        # In doubles, which hold every bound exactly, so the cast cannot step outside.
        value = self.centre + self.radius * flat[:, self.columns].double()
        value = value.round() if self.integer else value
        return value.clamp(self.low, self.high).to(self.dtype).reshape(-1, *self.shape)

    def invert(self, value: Tensor) -> Tensor:
        return (value.double() - self.centre) / torch.where(self.radius > 0, self.radius, 1)


class _DiscreteAction(nn.Module):
    start: Tensor

    def __init__(self, leaf: Leaf, start: int) -> None:
        super().__init__()
        self.columns, self.shape, self.dtype = slice(start, start + leaf.size), leaf.shape, _torch_dtype(leaf)
        self.register_buffer("start", torch.from_numpy(leaf.low.astype(np.int64).ravel()), persistent=False)

    def forward(self, flat: Tensor) -> Tensor:
        return (flat[:, self.columns].long() + self.start).to(self.dtype).reshape(-1, *self.shape)

    def invert(self, value: Tensor) -> Tensor:
        return value.long() - self.start


class ActionMap(nn.ModuleList):
    """Gives one tensor per leaf of the action space, in that leaf's shape and type."""

    def __init__(self, spaces: Spaces) -> None:
        super().__init__()
        number, choice = 0, spaces.continuous
        for leaf in spaces.action.leaves:
            if leaf.kind == "discrete":
                self.append(_DiscreteAction(leaf, choice))
                choice += leaf.size
            else:
                self.append(_BoxAction(leaf, number))
                number += leaf.size

    def forward(self, flat: Tensor) -> list[Tensor]:
        return [part(flat) for part in self]

    def invert(self, leaves: Sequence[Tensor]) -> Tensor:
        """The flat actions that give a batch of the environment's."""
        parts: list[Any] = list(self)
        columns = {
            part.columns.start: part.invert(leaf.reshape(len(leaf), math.prod(part.shape))).float()
            for part, leaf in zip(parts, leaves, strict=True)
        }
        return torch.cat([columns[start] for start in sorted(columns)], -1)

    def limits(self) -> tuple[Tensor, Tensor]:
        """The least and greatest continuous numbers of a flat action that make a difference."""
        boxes = [part for part in self if isinstance(part, _BoxAction)]
        low, high = [part.invert(part.low) for part in boxes], [part.invert(part.high) for part in boxes]
        return torch.cat([torch.zeros(0), *low]).float(), torch.cat([torch.zeros(0), *high]).float()


class ActionInput(nn.Module):
    """A flat action as a network reads it: numbers clipped as the environment gets them, choices one-hot."""

    low: Tensor
    high: Tensor
    column: Tensor
    option: Tensor

    def __init__(self, spaces: Spaces) -> None:
        super().__init__()
        self.continuous, self.size = spaces.continuous, spaces.continuous + sum(spaces.choices)
        low, high = ActionMap(spaces).limits()
        column = torch.tensor(
            [at for at, count in enumerate(spaces.choices, self.continuous) for _ in range(count)]
        )
        option = torch.tensor([index for count in spaces.choices for index in range(count)])
        for name, value in {"low": low, "high": high, "column": column, "option": option}.items():
            self.register_buffer(name, value, persistent=False)

    def forward(self, action: Tensor) -> Tensor:
        numbers = action[..., : self.continuous].clamp(self.low, self.high)
        if self.size == self.continuous:
            return numbers
        return torch.cat([numbers, (action.index_select(-1, self.column) == self.option).float()], -1)
