"""The estimates of Agarwal et al. (2021), "Deep RL at the Edge of the Statistical Precipice".

Scores come as one sequence per task. SciPy resamples each sequence on its own, which is the paper's
stratified bootstrap. Unlike in its library, rliable, tasks may have different numbers of runs.
"""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import stats

CONFIDENCE = 0.95
RESAMPLES = 10_000
CURVE_RESAMPLES = 2_000
BATCH = 500

Array = NDArray[np.float64]


def number(value: float, scale: float | None = None) -> str:
    """Enough digits for a quantity the size of `scale`, and no more."""
    size = abs(value if scale is None else scale)
    if 0 < size < 0.01 or size >= 1e12:
        return f"{value:.2e}"
    return f"{value:,.{0 if size >= 1000 else 1 if size >= 10 else 2 if size >= 0.5 or not size else 3}f}"


@dataclass(frozen=True)
class Estimate:
    """A value and its 95% interval. The ends are NaN if a task has only one run."""

    value: float
    low: float
    high: float

    @property
    def has_interval(self) -> bool:
        return not math.isnan(self.low)

    def __str__(self) -> str:
        if not self.has_interval:
            return number(self.value)
        scale = max(abs(self.low), abs(self.high))
        return f"{number(self.value, scale)} [{number(self.low, scale)}, {number(self.high, scale)}]"

    def as_metrics(self, name: str) -> dict[str, float]:
        return {name: self.value, f"{name}_low": self.low, f"{name}_high": self.high}


def _bootstrap(samples: Sequence[ArrayLike], statistic: Callable[..., Array], resamples: int) -> list[Any]:
    """The statistic and its percentile interval, with runs on the last axis. Seeded, so reports repeat."""
    # Sorted, so that the order in which the runs were named does not move the interval.
    arrays = [np.sort(np.asarray(sample, dtype=float), axis=-1) for sample in samples]
    value = statistic(*arrays, axis=-1)
    if min(array.shape[-1] for array in arrays) < 2:
        return [value, value * np.nan, value * np.nan]
    with warnings.catch_warnings(action="ignore", category=stats.DegenerateDataWarning):
        interval = stats.bootstrap(
            arrays,
            statistic,
            n_resamples=resamples,
            batch=BATCH,
            vectorized=True,
            axis=-1,
            confidence_level=CONFIDENCE,
            method="percentile",
            random_state=np.random.default_rng(0),
        ).confidence_interval
    return [value, interval.low, interval.high]


def _iqm(*tasks: Array, axis: int) -> Array:
    return stats.trim_mean(np.concatenate(tasks, axis=axis), 0.25, axis=axis)


def _improvement(*samples: Array, axis: int) -> Array:
    # The Mann-Whitney U statistic over the number of pairs, averaged over tasks.
    pairs = zip(samples[::2], samples[1::2], strict=True)
    signs = [np.sign(x[..., :, None] - y[..., None, :]).mean(axis=(-2, -1)) for x, y in pairs]
    return (np.mean(signs, axis=0) + 1) / 2


def interquartile_mean(tasks: Sequence[ArrayLike]) -> Estimate:
    """The mean of the middle half of all scores."""
    return Estimate(*map(float, _bootstrap(tasks, _iqm, RESAMPLES)))


def probability_of_improvement(x: Sequence[ArrayLike], y: Sequence[ArrayLike]) -> Estimate:
    """The chance that a run of x beats a run of y on a task picked at random. A tie counts half."""
    samples = [sample for pair in zip(x, y, strict=True) for sample in pair]
    return Estimate(*map(float, _bootstrap(samples, _improvement, RESAMPLES)))


def curve_band(curves: ArrayLike) -> list[Array]:
    """The interquartile mean of (runs, points) curves, and the two ends of its interval, point by point."""
    return _bootstrap([np.transpose(curves)], _iqm, CURVE_RESAMPLES)


def censored_median(values: Sequence[float | None]) -> float | None:
    """The median time to an event, where None means never. It is unknown unless most runs got there."""
    median = float(np.median([math.inf if value is None else value for value in values]))
    return median if math.isfinite(median) else None
