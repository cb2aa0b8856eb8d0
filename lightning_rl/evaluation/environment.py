"""Examining an environment for `check-env`: its checks, its speed, and a random policy's score."""

import argparse
import contextlib
import pkgutil
import statistics
import time
from typing import Any

from lightning_rl.config.registry import AGENTS, ALGORITHMS
from lightning_rl.core.batches import Episode
from lightning_rl.core.policy import Policy
from lightning_rl.data.collect.collector import Collector
from lightning_rl.data.collect.episodes import count_ends
from lightning_rl.data.collect.whole_episodes import CUT, MAX_EPISODE_STEPS, Play, frozen_collector
from lightning_rl.envs.adapters.opening import Opener, as_batch, is_single, open_batch, opened
from lightning_rl.envs.agents.joint import JointEnv
from lightning_rl.envs.batch import EnvBatch
from lightning_rl.envs.check.contract import Finding, check_contract, check_rendering, finding
from lightning_rl.envs.check.resume import check_resume
from lightning_rl.envs.check.speed import recommend, time_envs, time_layouts
from lightning_rl.envs.source import EnvSource
from lightning_rl.evaluation.playing import play_tasks
from lightning_rl.policies.random import RandomPolicy
from lightning_rl.policies.team import Team
from lightning_rl.spaces import Spaces

RESUME_STEPS = 400
#: The random policy may play this many times as long as one speed measurement.
PLAY_SHARE = 20
SPARSE = "Every random episode scored 0, so exploration may be hard."
ZERO_SUM = "The agents' mean return was always 0. If the game is zero-sum, add --agents.self_play true."


def examine(source: EnvSource, options: argparse.Namespace) -> dict[str, Any]:

    sections = ("spaces", "algorithms", "speed", "recommended", "resume", "random", "video")
    report: dict[str, Any] = {"env": source.name} | dict.fromkeys(sections)
    findings: list[Finding] = []
    start = time.perf_counter()
    env = source.make(options.max_envs)
    report["startup_seconds"] = time.perf_counter() - start
    if single := is_single(env):
        with contextlib.closing(env):
            if not isinstance(env, JointEnv):  # That one checks each agent's values at every step.
                findings += check_contract(env, source.action_masks, 4 * options.seconds)
    try:
        with contextlib.ExitStack() as cleanup:
            envs = open_batch(source, 1) if single else as_batch(source, env, 1)
            # A process may be able to make a simulator only once, so that one serves every check.
            if envs.resident:
                cleanup.callback(envs.close)
            else:
                envs.close()
            _try_training_parts(source, envs, options, report, findings)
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
    source: EnvSource,
    envs: EnvBatch,
    options: argparse.Namespace,
    report: dict[str, Any],
    findings: list[Finding],
) -> None:
    """Fill in `report` step by step, so that a failure keeps what was learned before it."""

    sides = envs.seating.sides if envs.seating else []
    every = [side.own for side in sides] or [envs.spaces]
    opener: Opener = (lambda *_: contextlib.nullcontext(envs)) if envs.resident else opened
    report["spaces"] = _describe(every[0])
    if envs.seating:
        policies = {x.name: {"agents": list(map(str, x.agents))} | _describe(x.own) for x in sides}
        report["agents"] = {"turn_based": envs.seating.turn_based, "policies": policies}
    report["algorithms"] = {name: _refusal(name, every) for name in AGENTS if name in ALGORITHMS}
    for name in dict.fromkeys(name for spaces in every for name in spaces.observation.skipped):
        findings.append(Finding("warning", f"The agent does not see text, so it ignores {name}."))

    if envs.resident:
        timings = [time_envs(source, envs.num_envs, options.seconds, opener)]
    else:
        timings, failures = time_layouts(source, options.max_envs, options.seconds)
        findings += failures
    best, alone = recommend(timings), timings[0].steps_per_second / timings[0].num_envs
    report["speed"] = [timing._asdict() for timing in timings]
    report["recommended"] = {"num_envs": best.num_envs, "vectorization": best.vectorization}

    # Two copies where they can coexist, since state shared between them also spoils a resume.
    copies = 2 if any(x.num_envs > 1 and x.vectorization == source.vectorization for x in timings) else 1
    reason = check_resume(source, copies, max(min(RESUME_STEPS, int(alone * 4 * options.seconds)), 8), opener)
    report["resume"] = {"exact": reason is None, "reason": reason}

    report["random"] = random = _play_randomly(source, envs, options, alone)
    if random["ends"].keys() == {CUT}:
        message = (
            f"No episode ended within {random['length']:,.0f} steps. If none does, set --data.time_limit."
        )
        findings.append(Finding("warning", message))
    if random["min"] == random["max"] == 0:
        findings.append(Finding("warning", ZERO_SUM if sides else SPARSE))


def _describe(spaces: Spaces) -> dict[str, Any]:
    return {
        "observation": " ".join(str(spaces.observation.space).split()),
        "action": " ".join(str(spaces.action.space).split()),
        "masked": spaces.masked,
    }


def _refusal(name: str, every: list[Spaces]) -> str | None:
    """`every` has the spaces of each policy."""
    kind = pkgutil.resolve_name(ALGORITHMS[name])
    if len(every) > 1 and kind().needs.replay is not None:
        return "it learns only one policy. Use PPO."
    return next(filter(None, map(kind.refusal, every)), None)


def _random_policy(envs: EnvBatch) -> Policy:
    if envs.seating is None:
        return RandomPolicy(envs.spaces)
    return Team(envs.seating, {side.name: RandomPolicy(side.own) for side in envs.seating.sides})


def _play_randomly(
    source: EnvSource, envs: EnvBatch, options: argparse.Namespace, rate: float
) -> dict[str, Any]:

    seconds = PLAY_SHARE * options.seconds
    max_steps = max(1, min(MAX_EPISODE_STEPS, int(rate * seconds)))
    with contextlib.ExitStack() as cleanup:
        policy, at_once = (
            _random_policy(envs),
            min(options.episodes, envs.num_envs) if envs.resident else 1,
        )
        if envs.resident:
            collector = Collector(envs, policy)
        else:
            collector = cleanup.enter_context(contextlib.closing(frozen_collector(policy, source, 1)))
        deadline, played = time.perf_counter() + seconds, list[Episode]()
        while not played or (len(played) < options.episodes and time.perf_counter() < deadline):
            played += play_tasks(collector, Play(at_once, len(played), False, max_steps), source.each_task())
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
