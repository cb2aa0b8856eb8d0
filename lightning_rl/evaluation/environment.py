"""Examining an environment for `check-env`: its checks, its speed, and a random policy's score."""

import argparse
import contextlib
import pkgutil
import statistics
import time
from typing import Any

import gymnasium as gym

from lightning_rl.config.registry import AGENTS, ALGORITHMS
from lightning_rl.core.batches import Episode
from lightning_rl.data.collect.episodes import count_ends
from lightning_rl.data.collect.whole_episodes import CUT, MAX_EPISODE_STEPS, Play, frozen_collector
from lightning_rl.envs.adapters.opening import open_spaces
from lightning_rl.envs.check.contract import Finding, check_contract, check_rendering, finding
from lightning_rl.envs.check.resume import check_resume
from lightning_rl.envs.check.speed import recommend, time_layouts
from lightning_rl.envs.source import EnvSource
from lightning_rl.evaluation.playing import play_tasks
from lightning_rl.policies.random import RandomPolicy
from lightning_rl.spaces import Spaces

RESUME_STEPS = 400
#: The random policy may play this many times as long as one speed measurement.
PLAY_SHARE = 20


def examine(source: EnvSource, options: argparse.Namespace) -> dict[str, Any]:

    sections = ("spaces", "algorithms", "speed", "recommended", "resume", "random", "video")
    report: dict[str, Any] = {"env": source.name} | dict.fromkeys(sections)
    findings: list[Finding] = []
    start = time.perf_counter()
    with contextlib.closing(source.make()) as env:
        report["startup_seconds"] = time.perf_counter() - start
        if single := isinstance(env, gym.Env):
            findings += check_contract(env, source.action_masks, 4 * options.seconds)
    try:
        _try_training_parts(source, options, report, findings)
    except Exception as error:
        # An environment that broke the contract fails here for the reason already given.
        if not any(found.level == "error" for found in findings):
            findings.append(finding("error", error, "Training would stop: "))
    else:
        reason = check_rendering(source) if single else "only single Gymnasium environments are tried"
        report["video"] = {"works": reason is None, "reason": reason}
    report["findings"] = [found._asdict() for found in findings]
    return {"ok": not any(found.level == "error" for found in findings)} | report


def _try_training_parts(
    source: EnvSource, options: argparse.Namespace, report: dict[str, Any], findings: list[Finding]
) -> None:
    """Fill in `report` step by step, so that a failure keeps what was learned before it."""

    spaces = open_spaces(source)
    report["spaces"] = {
        "observation": " ".join(str(spaces.observation.space).split()),
        "action": " ".join(str(spaces.action.space).split()),
        "masked": spaces.masked,
    }
    report["algorithms"] = {
        name: pkgutil.resolve_name(ALGORITHMS[name]).refusal(spaces) for name in AGENTS if name in ALGORITHMS
    }
    for name in spaces.observation.skipped:
        findings.append(Finding("warning", f"The agent does not see text, so it ignores {name}."))

    timings, failures = time_layouts(source, options.max_envs, options.seconds)
    findings += failures
    best, alone = recommend(timings), timings[0].steps_per_second / timings[0].num_envs
    report["speed"] = [timing._asdict() for timing in timings]
    report["recommended"] = {"num_envs": best.num_envs, "vectorization": best.vectorization}

    # Two copies where they can coexist, since state shared between them also spoils a resume.
    copies = 2 if any(x.num_envs > 1 and x.vectorization == source.vectorization for x in timings) else 1
    reason = check_resume(source, copies, max(min(RESUME_STEPS, int(alone * 4 * options.seconds)), 8))
    report["resume"] = {"exact": reason is None, "reason": reason}

    report["random"] = random = _play_randomly(source, spaces, options, alone)
    if random["ends"].keys() == {CUT}:
        message = (
            f"No episode ended within {random['length']:,.0f} steps. If none does, set --data.time_limit."
        )
        findings.append(Finding("warning", message))
    if random["min"] == random["max"] == 0:
        findings.append(Finding("warning", "Every random episode scored 0, so exploration may be hard."))


def _play_randomly(
    source: EnvSource, spaces: Spaces, options: argparse.Namespace, rate: float
) -> dict[str, Any]:

    seconds = PLAY_SHARE * options.seconds
    max_steps = max(1, min(MAX_EPISODE_STEPS, int(rate * seconds)))
    with contextlib.closing(frozen_collector(RandomPolicy(spaces), source, 1)) as collector:
        deadline, played = time.perf_counter() + seconds, list[Episode]()
        while not played or (len(played) < options.episodes and time.perf_counter() < deadline):
            played += play_tasks(collector, Play(1, len(played), False, max_steps), source.each_task())
    returns = [episode.total_reward for episode in played]
    return {
        "episodes": len(played),
        "mean": statistics.fmean(returns),
        "std": statistics.stdev(returns) if len(returns) > 1 else None,
        "min": min(returns),
        "max": max(returns),
        "length": statistics.fmean(episode.length for episode in played),
        "ends": count_ends(played),
    }
