"""Timing an environment alone, in copies and in subprocesses."""

import contextlib
import dataclasses
import os
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from lightning_rl.envs.adapters.gymnasium import EnvBatch
from lightning_rl.envs.check.actions import RandomActions
from lightning_rl.envs.check.contract import Finding, finding
from lightning_rl.envs.source import EnvSource, Vectorization

# About what a small policy takes for a batch of any size. Copies share it.
ACTING_SECONDS = 150e-6
# Fewer copies, and none in subprocesses, are preferred while they reach this share of the best rate.
GOOD_ENOUGH = 0.8


class Timing(NamedTuple):
    """`reset_seconds` is per copy. The rate counts the steps of all copies, and includes their resets."""

    vectorization: Vectorization
    num_envs: int
    startup_seconds: float
    reset_seconds: float
    steps_per_second: float

    @property
    def acting_rate(self) -> float:
        return self.num_envs / (self.num_envs / self.steps_per_second + ACTING_SECONDS)


def _timed(call: Callable[..., Any], *args: Any) -> float:
    start = time.perf_counter()
    call(*args)
    return time.perf_counter() - start


def _durations(measure: Callable[[], float], seconds: float) -> list[float]:
    deadline, durations = time.perf_counter() + seconds, [measure()]
    while time.perf_counter() < deadline:
        durations.append(measure())
    return durations


def time_envs(source: EnvSource, num_envs: int, seconds: float) -> Timing:
    start = time.perf_counter()
    envs: Any = source.open(num_envs)
    with contextlib.closing(envs):
        gymnasium = isinstance(envs, EnvBatch)
        num_envs = envs.num_envs if gymnasium else envs.batch_size[0]
        reset = (lambda: envs.reset(0)) if gymnasium else envs.reset
        reset()
        startup = time.perf_counter() - start
        resets = _durations(lambda: _timed(reset), seconds / 10)
        if gymnasium:
            actions = RandomActions(envs.spaces, 0)
            steps = _durations(lambda: _timed(envs.step, actions.suit(envs)), seconds)
        else:
            steps = _durations(
                lambda: _timed(lambda: envs.rollout(20, break_when_any_done=False)) / 20, seconds
            )
    rate = num_envs / statistics.fmean(steps)
    return Timing(source.vectorization, num_envs, startup, statistics.median(resets) / num_envs, rate)


def time_layouts(source: EnvSource, max_envs: int, seconds: float) -> tuple[list[Timing], list[Finding]]:
    """One copy, then ever more in this process, then ever more in subprocesses while that pays."""
    own = source.vectorization in ("native", "envpool")
    modes: list[Vectorization] = [source.vectorization] if own else ["in_process", "subprocess"]
    timings, findings = [time_envs(dataclasses.replace(source, vectorization=modes[0]), 1, seconds)], []
    if timings[0].num_envs > 1:  # The user built a batch, which keeps its size.
        return timings, []
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for mode in modes:
        for count in sorted({min(2**power, max_envs) for power in range(1, max_envs.bit_length() + 1)} - {1}):
            best = max(timing.steps_per_second for timing in timings)
            try:
                timings.append(time_envs(dataclasses.replace(source, vectorization=mode), count, seconds))
            except Exception as error:
                findings.append(finding("warning", error, f"{count} copies do not run {mode}: "))
                break
            # A simulator that mostly waits gains from more processes than cores.
            gained = timings[-1].steps_per_second * GOOD_ENOUGH > best
            if mode == "subprocess" and count >= cores and not gained:
                break
    return timings, findings


def recommend(timings: Sequence[Timing]) -> Timing:
    """The simplest layout that collects nearly as fast as the best."""
    best = max(timing.acting_rate for timing in timings)
    good = [timing for timing in timings if timing.acting_rate >= GOOD_ENOUGH * best]
    return min(good, key=lambda timing: (timing.vectorization == "subprocess", timing.num_envs))
