"""The arithmetic behind the tables."""

import math
from collections.abc import Sequence

import numpy as np


def interquartile_mean(values: Sequence[float] | np.ndarray) -> np.ndarray:
    """The mean over the last axis without its lowest and highest quarters, rounded down to whole values.

    Five seeds lose their best and worst; three lose none.
    """
    ordered = np.sort(values, axis=-1)
    count = ordered.shape[-1]
    return ordered[..., count // 4 : count - count // 4].mean(axis=-1)


def bootstrap_interval(scores: Sequence[float], resamples: int = 10_000) -> tuple[float, float]:
    """A 95% percentile interval for the interquartile mean, resampling seeds."""
    samples = np.random.default_rng(0).choice(scores, (resamples, len(scores)))
    low, high = np.percentile(interquartile_mean(samples), [2.5, 97.5])
    return float(low), float(high)


def paired_ratios(numerators: Sequence[float], denominators: Sequence[float]) -> list[float]:
    """One ratio per repeat. A machine's speed drifts, so only neighbouring runs are comparable."""
    return [a / b for a, b in zip(numerators, denominators, strict=True)]


def censored_median(values: Sequence[float | None]) -> float:
    """The median with each None (never solved) ranked last; infinite unless over half are known."""
    return float(np.median([math.inf if value is None else value for value in values]))
