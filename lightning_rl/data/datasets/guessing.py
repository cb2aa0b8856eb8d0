"""The spaces that a file's arrays suggest, where there is no environment to ask."""

from collections.abc import Iterator, Mapping

import numpy as np
from gymnasium import spaces

from lightning_rl.data.datasets.contents import Rows

ROWS_AT_ONCE = 2**16


def guess_space(arrays: Mapping[str, Rows], key: str, acted: np.ndarray) -> spaces.Space:
    """`acted` is the rows that are steps."""
    if key not in arrays:
        parts = {name[len(key) + 1 :].partition("/")[0] for name in arrays if name.startswith(f"{key}/")}
        return spaces.Dict({part: guess_space(arrays, f"{key}/{part}", acted) for part in sorted(parts)})
    array, acting = arrays[key], key.startswith("actions")
    shape, whole = array.shape, array.dtype.kind != "f"
    if whole and (acting or not shape):
        seen = [*_extremes(array, acted if acting else np.arange(array.size), whole)]
        if f"next_{key}" in arrays:
            seen += _extremes(arrays[f"next_{key}"], acted, whole)
        # From 0 unless some are below it, since the first choices may never have been taken.
        start = np.min(seen, 0).clip(max=0)
        counts = (np.max(seen, 0) - start + 1).clip(min=2)
        if counts.size > 1:
            return spaces.MultiDiscrete(counts, start=start)
        return spaces.Discrete(counts.item(), start=start.item())
    if acting:
        largest = np.abs([*_extremes(array, acted, whole)]).max(0)
        bound = np.maximum(largest, 1).astype(np.float32).reshape(shape or (1,))
        return spaces.Box(-bound, bound)
    if array.dtype == np.uint8:
        return spaces.Box(0, 255, shape, np.uint8)
    return spaces.Box(-np.inf, np.inf, shape)


def _extremes(array: Rows, rows: np.ndarray, whole: bool) -> Iterator[np.ndarray]:
    """The least and the greatest of each chunk."""
    for start in range(0, len(rows), ROWS_AT_ONCE):
        chunk = array[rows[start : start + ROWS_AT_ONCE]].astype(np.int64 if whole else np.float32)
        # Values that are not finite are reported later, with their place.
        chunk = np.nan_to_num(chunk, posinf=0, neginf=0)
        yield from (chunk.min(0), chunk.max(0))
