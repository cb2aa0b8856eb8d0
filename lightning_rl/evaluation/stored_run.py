"""Scoring a stored run's policy, as the `evaluate` command asks."""

import argparse
import dataclasses
import math
import statistics
from collections.abc import Sequence
from typing import Any

import gymnasium as gym

from lightning_rl.config.files import flatten
from lightning_rl.core.batches import Transitions
from lightning_rl.core.policy import Policy
from lightning_rl.data.collect.episodes import by_task, mean_return, summarize
from lightning_rl.data.collect.whole_episodes import CUT, MAX_COPIES, MAX_EPISODE_STEPS, Play
from lightning_rl.envs.agents.options import Agents
from lightning_rl.envs.seeding import derive_seed
from lightning_rl.envs.source import EnvSource
from lightning_rl.envs.tasks import read_tasks
from lightning_rl.errors import ConfigError, TrainingError, notices
from lightning_rl.evaluation.playing import play_in, record_video
from lightning_rl.runs.environment import run_source

# A stream of seeds apart from training's, which chose `best.ckpt` and would flatter it.
FRESH_SEEDS = 1000


def source_for(saved: dict[str, Any], options: argparse.Namespace) -> EnvSource:
    data = saved["config"]["data"]
    source = run_source(data, options.overrides, options.trust_code)
    trained = saved["config"].get("eval") or {}
    only = options.task or (None if "data.tasks" in options.overrides else trained.get("task"))
    _check_tasks(source, data.get("tasks") or [], options.overrides)
    return dataclasses.replace(
        source, only_task=None if only is None else str(only), agents=_agents_for(saved, options)
    )


def _agents_for(saved: dict[str, Any], options: argparse.Namespace) -> Agents:
    """A stored policy takes an agent's own observation, so no state is read for a critic."""
    given = (saved["config"].get("agents") or {}) | {"central_critic": False}
    if options.opponents is not None and not given.get("self_play"):
        raise ConfigError("--agents.opponents is for a run of --agents.self_play, and this is not one.")
    stored = Agents(**given | ({} if options.opponents is None else {"opponents": None}))
    if not options.trust_code and (code := [path for paths in stored.code().values() for path in paths]):
        raise ConfigError(
            f"This checkpoint names code to import: {', '.join(code)}. If you trust it, pass --trust_code."
        )
    return stored if options.opponents is None else dataclasses.replace(stored, opponents=options.opponents)


def evaluate_run(
    saved: dict[str, Any],
    source: EnvSource,
    policy: Policy,
    contexts: Sequence[Transitions],
    options: argparse.Namespace,
) -> dict[str, Any]:
    trained, episodes = saved["config"].get("eval") or {}, options.episodes
    deterministic = options.deterministic or (not options.sampled and trained.get("deterministic", True))
    max_steps = options.max_steps or trained.get("max_steps", MAX_EPISODE_STEPS)
    play = Play(episodes, derive_seed(options.seed, FRESH_SEEDS), deterministic, max_steps)
    # Each process takes a second to start. The number is fixed, as it decides the episodes' seeds.
    copies = 1 if options.render else 4 if source.vectorization == "subprocess" else MAX_COPIES
    try:
        if options.video:  # First, so that a renderer's failure wastes no evaluation.
            record_video(
                options.video, source, policy, play._replace(episodes=options.video_episodes or 1), contexts
            )
        played = play_in(_live(source) if options.render else source, copies, policy, play, contexts)
    except TrainingError as error:
        raise TrainingError(f"Evaluation in {source.name} failed: {error}.") from error
    if cut := sum(episode.end_reason == CUT for episode in played):
        notices.warning(f"{cut} of {len(played)} episodes were cut at {max_steps:,} steps (--max_steps).")
    returns = [episode.total_reward for episode in played]
    return {
        "step": saved["step"],
        "env_steps": saved["env_steps"],
        "env": source.name,
        "overrides": flatten(options.overrides)
        | {name: x for name in ("task", "context", "max_steps") if (x := vars(options)[name]) is not None}
        | (
            {}
            if options.opponents is None
            else {"opponents": "+".join(x.name for x in source.agents.fixed_opponents())}
        ),
        "deterministic": deterministic,
        "seed": options.seed,
        "episodes": len(played),
        "tasks": {
            task.name: mean_return(group)
            for task, group in zip(source.tasks, by_task(played, len(source.tasks)), strict=True)
            if group
        },
        "mean": statistics.fmean(returns),
        "std": statistics.stdev(returns) if len(played) > 1 else None,
        # Tasks are played on the same seeds, and the gaps between them are no chance variation.
        "interval": mean_interval([statistics.fmean(returns[seed::episodes]) for seed in range(episodes)]),
        "returns": returns,
        "lengths": [episode.length for episode in played],
        "metrics": {name.removeprefix("/"): value for name, value in summarize(played, "").items()},
        "video": str(options.video) if options.video else None,
    }


def _check_tasks(source: EnvSource, trained_on: list[Any], overrides: dict[str, Any]) -> None:

    names = [task.name for task in read_tasks(trained_on)]
    if source.task_id and [task.name for task in source.tasks] != names:
        raise ConfigError(
            f"The policy knows a task by its place, so --data.tasks must be named {', '.join(names)}, in "
            "that order. To play one of them, use --task."
        )
    if "data.env" in overrides and "data.tasks" not in overrides and any(task.env for task in source.tasks):
        raise ConfigError(
            "The run's tasks name environments of their own. Pass --data.tasks with --data.env."
        )


def _live(source: EnvSource) -> EnvSource:
    """The recipe for a copy in a window: the environment's own, or else one that shows its frames."""

    env = dataclasses.replace(source, vectorization="in_process").make()
    modes = env.metadata.get("render_modes", ()) if isinstance(env, gym.Env) else ()
    env.close()
    # Frames that were asked for in training may be the observations.
    if "human" in modes and source.env_kwargs.get("render_mode") != "rgb_array":
        return source.rendering("human")
    if "rgb_array" not in modes:
        raise ConfigError(f"{source.name} cannot be shown: its render_modes have no human or rgb_array.")
    wrappers = [*source.wrappers, gym.wrappers.HumanRendering]
    return dataclasses.replace(source.rendering("rgb_array"), wrappers=wrappers)


def mean_interval(values: Sequence[float]) -> list[float] | None:
    """Student's 95% interval of the mean; None for a single value."""
    from scipy.special import stdtrit

    if len(values) < 2:
        return None
    half = float(stdtrit(len(values) - 1, 0.975)) * statistics.stdev(values) / math.sqrt(len(values))
    return [statistics.fmean(values) - half, statistics.fmean(values) + half]
