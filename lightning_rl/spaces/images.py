"""Guessing which arrays are pictures, and where they keep their channels."""

from typing import Literal

import numpy as np

#: Where a picture's channels are; or `none`, for an array that is not read as one.
Channels = Literal["first", "last", "none"]
MAX_CHANNELS = 16
MIN_SIDE = 5


def pixel_range(low: np.ndarray, high: np.ndarray) -> bool:
    return bool((low == 0).all() and ((high == 1).all() or (high == 255).all()))


def guess_channels(low: np.ndarray, high: np.ndarray) -> Channels:
    """Two equal sides are the picture, as on a board with any number of planes."""
    square = low.ndim == 3 and low.shape[1] in low.shape[::2]
    if square and low.shape[1] >= MIN_SIDE and pixel_range(low, high):
        return "last" if low.shape[0] == low.shape[1] else "first"
    return guess_by_shorter_end(low, high)


def guess_by_shorter_end(low: np.ndarray, high: np.ndarray) -> Channels:
    """The guess for a picture that is not square, and format 1's for all."""
    sides, first = list(low.shape), low.ndim < 3 or low.shape[0] < low.shape[2]
    if len(sides) == 3:
        if sides.pop(0 if first else 2) > MAX_CHANNELS:
            return "none"
    elif len(sides) != 2 or low.dtype != np.uint8:
        return "none"
    if min(sides) < MIN_SIDE or not pixel_range(low, high):
        return "none"
    return "first" if first else "last"
