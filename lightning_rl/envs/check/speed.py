"""Timing an environment alone, in copies and in subprocesses."""

import dataclasses
import statistics
import time
from collections.abc import Sequence
from typing import NamedTuple

from lightning_rl.backend.limits import usable_cores
from lightning_rl.envs.adapters.opening import Opener, opened
from lightning_rl.envs.check.actions import random_actions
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


def time_envs(source: EnvSource, num_envs: int, seconds: float, opener: Opener = opened) -> Timing:
    began, resets, steps = time.perf_counter(), list[float](), list[float]()
    with opener(source, num_envs) as envs:
        obs, actions = envs.reset(0), random_actions(envs, 0)
        startup = time.perf_counter() - began
        while not resets or time.perf_counter() < began + startup + seconds / 10:
            start, obs = time.perf_counter(), envs.reset(0)
            resets.append(time.perf_counter() - start)
        deadline = time.perf_counter() + seconds
        while not steps or time.perf_counter() < deadline:
            action = actions.suit(obs)
            start, obs = time.perf_counter(), envs.step(action).obs
            steps.append(time.perf_counter() - start)
    count, rate = envs.num_envs, envs.num_envs / statistics.fmean(steps)
    return Timing(source.vectorization, count, startup, statistics.median(resets) / count, rate)


def time_layouts(source: EnvSource, max_envs: int, seconds: float) -> tuple[list[Timing], list[Finding]]:
    """One copy, then ever more in this process, then ever more in subprocesses while that pays."""
    own = source.vectorization in ("native", "envpool")
    modes: list[Vectorization] = [source.vectorization] if own else ["in_process", "subprocess"]
    timings, findings = [time_envs(dataclasses.replace(source, vectorization=modes[0]), 1, seconds)], []
    if timings[0].num_envs > 1:  # The user built a batch, which keeps its size.
        return timings, []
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
            if mode == "subprocess" and count >= usable_cores() and not gained:
                break
    return timings, findings


def recommend(timings: Sequence[Timing]) -> Timing:
    """The simplest layout that collects nearly as fast as the best."""
    best = max(timing.acting_rate for timing in timings)
    good = [timing for timing in timings if timing.acting_rate >= GOOD_ENOUGH * best]
    return min(good, key=lambda timing: (timing.vectorization == "subprocess", timing.num_envs))
