"""Carrying a step's `info` to the replay, for an environment whose goal functions read it.

An environment's own process imports this, so it imports no torch.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np

from lightning_rl.envs.infos import CARRIED, MAX_DEPTH

#: A larger array, such as a picture, is not kept.
MAX_NUMBERS = 64


class WatchedInfo(dict[Any, Any]):
    """An `info` that notes which keys it is asked for."""

    def __init__(self) -> None:
        super().__init__()
        self.asked: dict[Any, None] = {}

    def __missing__(self, key: Any) -> Any:
        self.asked[key] = None
        raise KeyError(key)

    def get(self, key: Any, default: Any = None, /) -> Any:
        self.asked[key] = None
        return default

    def __contains__(self, key: object) -> bool:
        self.asked[key] = None
        return False


@dataclass(frozen=True)
class Entry:
    path: tuple[Any, ...]
    shape: tuple[int, ...] = ()
    dtype: np.dtype = np.dtype(float)  # noqa: RUF009


def _entries(info: Mapping[Any, Any], path: tuple[Any, ...] = ()) -> Iterator[Entry]:
    for key, value in info.items():
        if isinstance(value, Mapping):
            yield from _entries(value, (*path, key)) if len(path) < MAX_DEPTH else ()
        elif (array := _numbers(value)) is not None and 0 < array.size <= MAX_NUMBERS:
            yield Entry((*path, key), array.shape, array.dtype)


def _numbers(value: Any) -> np.ndarray | None:
    try:
        array = np.asarray(value)
    except ValueError:  # A ragged list.
        return None
    return array if array.dtype.kind in "biuf" else None


class InfoLayout:
    """An `info`'s numbers as one row, with NaN for those that a step lacks.

    It has the entries of an example, and a number for each other key that was asked for.
    """

    def __init__(self, example: Mapping[Any, Any], asked: Mapping[Any, None]) -> None:
        self.entries = [*_entries(example), *(Entry((key,)) for key in asked if key not in example)]
        ends = np.cumsum([0, *(math.prod(entry.shape) for entry in self.entries)]).tolist()
        self.width, self._spans = ends[-1], list(map(slice, ends, ends[1:]))

    def pack(self, info: Mapping[Any, Any]) -> np.ndarray:
        row = np.full(self.width, np.nan)
        for entry, span in zip(self.entries, self._spans, strict=True):
            value: Any = info
            for key in entry.path:
                value = value.get(key) if isinstance(value, Mapping) else None
            if (array := _numbers(value)) is not None and array.size == span.stop - span.start:
                row[span] = array.ravel()
        return row

    def unpack(self, row: np.ndarray) -> dict[Any, Any]:
        info: dict[Any, Any] = {}
        for entry, span in zip(self.entries, self._spans, strict=True):
            if not np.isnan(values := row[span]).all():
                holder = info
                for key in entry.path[:-1]:
                    holder = holder.setdefault(key, {})
                # The example's `0` may be another step's `0.5`.
                exact = entry.dtype.kind == "f" or (values.astype(entry.dtype) == values).all()
                values = values.astype(entry.dtype) if exact else values
                holder[entry.path[-1]] = values.reshape(entry.shape) if entry.shape else values.item()
        return info


class CarryInfo(gym.Wrapper):
    """Repeats the row under keys that every kind of batch passes on, and that end in `Rollout.carried`."""

    def __init__(self, env: gym.Env, layout: InfoLayout) -> None:
        super().__init__(env)
        self._layout, self._keys = layout, [f"{CARRIED}{place:06}" for place in range(layout.width)]

    def step(self, action: Any) -> Any:
        *result, info = self.env.step(action)
        return *result, {**info, **dict(zip(self._keys, self._layout.pack(info).tolist(), strict=True))}
