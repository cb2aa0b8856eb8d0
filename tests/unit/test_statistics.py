"""The reference figures are rliable 1.2.0's (with arch 7.2.0) on these very scores.

They come from `get_interval_estimates` with `aggregate_iqm` (20,000 resamples; 5,000 for the curve) and
`probability_of_improvement` (4,000). Intervals differ by resampling noise, and values not at all.
"""

import math

import numpy as np
import pytest
from pytest import approx

from lightning_rl.studies import statistics
from lightning_rl.studies.statistics import Estimate, interquartile_mean, probability_of_improvement

X = [
    [0.5, 0.3, 0.5, 0.4, 0.5, 0.6, 0.1],
    [0.8, 0.8, 0.9, 0.8, 0.7, 0.7, 0.7],
    [0.2, 0.0, 0.2, 0.4, 0.3, 0.2, -0.3],
]
Y = [[0.4, 0.4, 0.3, 0.1, 0.2, 0.4], [0.4, 0.7, 0.7, 0.6, 0.9, 0.9], [0.4, 0.1, 0.4, 0.3, 0.3, 0.3]]
CURVES = np.transpose(
    [
        [0.0, -0.1, -0.2, -0.1, -0.1, 0.0, 0.1, 0.0],
        [1.1, 1.0, 1.4, 2.0, 1.0, 1.3, 1.7, 0.8],
        [3.1, 4.4, 3.1, 3.8, 3.6, 2.9, 2.3, 3.1],
    ]
)


@pytest.mark.parametrize(
    ("tasks", "value", "interval"),
    [(X, 0.46363636, (0.39090909, 0.52727273)), (Y, 0.39, (0.34, 0.45)), (X[:1], 0.44, (0.28, 0.52))],
)
def test_the_interquartile_mean_is_rliables(tasks, value, interval):
    estimate = interquartile_mean(tasks)
    assert estimate.value == approx(value)
    assert (estimate.low, estimate.high) == approx(interval, abs=0.011)


def test_the_probability_of_improvement_is_rliables():
    estimate = probability_of_improvement(X, Y)
    assert estimate.value == approx(0.5396825396825397)
    assert (estimate.low, estimate.high) == approx((0.37301587, 0.71428571), abs=0.011)


def test_the_band_is_rliables():
    value, low, high = statistics.curve_band(CURVES)
    assert value == approx([-0.05, 1.2, 3.225])
    assert low == approx([-0.125, 0.975, 2.85], abs=0.051)
    assert high == approx([0.025, 1.625, 3.75], abs=0.051)


def test_runs_are_resampled_within_their_task():
    assert interquartile_mean([[0, 0], [10, 10]]) == Estimate(5, 5, 5)
    assert interquartile_mean([[0, 0, 10, 10]]) == Estimate(5, 0, 10)


def test_the_order_of_runs_does_not_move_an_interval():
    scores = np.random.default_rng(0).normal(size=20)
    assert interquartile_mean([scores]) == interquartile_mean([scores[::-1]])


def test_one_run_has_a_value_and_no_interval():
    assert str(interquartile_mean([[12.5]])) == "12.5"
    estimate = probability_of_improvement([[2]], [[1, 2]])
    assert estimate.value == 0.75 and math.isnan(estimate.low)


@pytest.mark.parametrize(
    ("times", "median"), [([1, 5, None], 5), ([1, 3, 5, None], 4), ([1, None], None), ([None], None)]
)
def test_an_unsolved_run_counts_as_never(times, median):
    assert statistics.censored_median(times) == median


@pytest.mark.parametrize(
    ("estimate", "text"),
    [
        (Estimate(-1234.56, -1500, -900.2), "-1,235 [-1,500, -900]"),
        (Estimate(0.75, 0, 1), "0.75 [0.00, 1.00]"),
        (Estimate(2e-4, 1e-4, 3e-4), "2.00e-04 [1.00e-04, 3.00e-04]"),
    ],
)
def test_an_estimate_shows_the_digits_that_its_size_needs(estimate, text):
    assert str(estimate) == text
