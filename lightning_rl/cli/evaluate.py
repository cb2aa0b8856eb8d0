"""`evaluate`: score or watch a trained policy."""

import argparse
import dataclasses
import hashlib
import json
import math
import os
import re
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_rl.cli.common.options import (
    ENV_HELP,
    RUN_HELP,
    add_checkpoint_options,
    add_env_options,
    checkpoint_name,
    parse_with_env,
)
from lightning_rl.cli.common.parser import Parser, count
from lightning_rl.cli.common.results import Results, add_result_options, chatter_to_stderr
from lightning_rl.config.files import flatten
from lightning_rl.errors import ConfigError, TrainingError, at_least, notices
from lightning_rl.runs.trust import recipe_code, run_source

if TYPE_CHECKING:
    from lightning_rl.core.batches import Episode, Transitions
    from lightning_rl.core.policy import Policy
    from lightning_rl.envs.source import EnvSource

EPISODES, WATCHED_EPISODES = 20, 3
# A stream of seeds apart from training's, which chose `best.ckpt` and would flatter it.
FRESH_SEEDS = 1000


def parser() -> Parser:
    parser = Parser("evaluate", "RUN [OPTIONS]", f"the environment (default: the run's own):\n{ENV_HELP}")
    add = parser.add_argument
    add("run", metavar="RUN", help=RUN_HELP)
    add_checkpoint_options(parser)
    add("--episodes", type=count, metavar="N", help=f"default: {EPISODES}; {WATCHED_EPISODES} with --render")
    add("--seed", type=count, default=0, metavar="N", help="chooses the episodes; default: 0")
    add("--max_steps", type=count, metavar="N", help="cut a longer episode; default: as in training")
    add("--task", metavar="NAME", help="play only this task; default: --eval.task, or else each")
    add("--context", type=count, metavar="N", help="a meta-learner's steps per task; default: as in training")
    acting = parser.add_mutually_exclusive_group().add_argument
    acting("--deterministic", action="store_true", help="take the most likely action")
    acting("--sampled", action="store_true", help="sample actions; default: as training evaluated")
    add("--video", type=Path, metavar="FILE", help="write a .gif or .mp4; needs no display")
    add("--video_episodes", type=count, metavar="N", help="how many the video shows; default: 1")
    add("--render", action="store_true", help="show the episodes live, in a window")
    add_result_options(parser)
    add_env_options(parser)
    return parser


def _parse(args: list[str]) -> argparse.Namespace:
    options = parse_with_env(parser(), args)
    at_least(1, "", episodes=options.episodes, max_steps=options.max_steps)
    at_least(1, "", video_episodes=options.video_episodes)
    at_least(0, "", seed=options.seed, context=options.context)
    if options.video_episodes and not options.video:
        raise ConfigError("--video_episodes needs --video.")
    displays = ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER")
    if options.render and sys.platform == "linux" and not any(map(os.environ.get, displays)):
        raise ConfigError("--render needs a display, and there is none. Use --video FILE.")
    if options.video:
        from lightning_rl.evaluation.video import check_video_path

        options.video = check_video_path(options.video.expanduser())
    return options


def main(args: list[str]) -> None:
    options = _parse(args)
    results = Results(options, f"evaluate {options.run}", options.run)
    which = checkpoint_name(options.run, options.checkpoint)
    with chatter_to_stderr():
        result = {"run": options.run, "checkpoint": which} | _evaluate(options, results.uri)
    text = json.dumps(result, indent=2)
    print(text if options.json else _describe(result), flush=True)

    # Each set of conditions has names of its own, apart from training's `eval/` curves.
    label, step = _label(result), result["step"]
    stem = f"evaluations/{label}/step_{step:09d}_seed_{result['seed']}_episodes_{result['episodes']}"
    files = {f"{stem}.json": text.encode()}
    if options.video:
        files[stem + options.video.suffix.lower()] = options.video.read_bytes()
    metrics = dict(result["metrics"])
    metrics |= {f"task/{name}": mean for name, mean in result["tasks"].items()}
    if result["interval"]:
        metrics["return_low"], metrics["return_high"] = result["interval"]
    results.publish(files, {f"evaluate/{label}/{name}": value for name, value in metrics.items()}, step)


def _evaluate(options: argparse.Namespace, uri: str) -> dict[str, Any]:
    from lightning_rl.data.collect.episodes import by_task, mean_return, summarize
    from lightning_rl.envs.seeding import derive_seed
    from lightning_rl.evaluation.evaluator import CUT, MAX_EPISODE_STEPS, record_video
    from lightning_rl.runs.loading import build_policy, load_checkpoint

    saved = load_checkpoint(options.run, options.checkpoint or "last", uri)
    source = run_source(saved["config"]["data"], options.overrides, options.trust_code)
    policy = build_policy(saved, options.trust_code)
    trained = saved["config"].get("eval") or {}
    only = options.task or (None if "data.tasks" in options.overrides else trained.get("task"))
    source = dataclasses.replace(source, only_task=None if only is None else str(only))
    _check_tasks(source, saved["config"]["data"].get("tasks") or [], options.overrides)
    source, contexts = _with_context(policy, source, saved, options)
    deterministic = options.deterministic or (not options.sampled and trained.get("deterministic", True))
    max_steps = options.max_steps or trained.get("max_steps", MAX_EPISODE_STEPS)
    how = (derive_seed(options.seed, FRESH_SEEDS), deterministic, max_steps)
    episodes = options.episodes or (WATCHED_EPISODES if options.render else EPISODES)
    try:
        if options.video:  # First, so that a renderer's failure wastes no evaluation.
            record_video(policy, source, options.video, options.video_episodes or 1, *how, contexts)
        shown = _live(source) if options.render else source
        played = _play(policy, shown, episodes, options.render, how, contexts)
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
        | {name: x for name in ("task", "context", "max_steps") if (x := getattr(options, name)) is not None},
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


def _with_context(
    policy: "Policy", source: "EnvSource", saved: dict[str, Any], options: argparse.Namespace
) -> tuple["EnvSource", list["Transitions"]]:
    """A meta-learner plays the unseen tasks, or the one asked for, with context from the run's data set."""
    from lightning_rl.algorithms.meta_awac.policy import ContextPolicy

    if not isinstance(policy, ContextPolicy):
        if options.context is not None:
            raise ConfigError("--context is for a meta-learner, and this policy takes none.")
        return source, []
    from lightning_rl.data.datasets.opening import open_table
    from lightning_rl.data.datasets.sampling import draw_contexts
    from lightning_rl.data.datasets.splitting import hold_out_tasks, unseen_source

    data = saved["config"]["data"]
    if (code := recipe_code(data["dataset"])) and not options.trust_code:
        raise ConfigError(
            f"This checkpoint names code to import: {', '.join(code)}. If you trust it, pass --trust_code."
        )
    recorded_in = run_source(data, {}, options.trust_code) if isinstance(data["dataset"], dict) else source
    table = open_table(data["dataset"], recorded_in, policy.spaces)
    if table.fingerprint != saved["dataset"]:
        raise ConfigError(f"{table.name} has changed since the run, so it cannot say which tasks are unseen.")
    if source.only_task is None and "data.tasks" not in options.overrides:
        source = unseen_source(source, table, hold_out_tasks(table, data["holdout"]))
    names = [task.name for task in source.tasks if source.only_task in (None, task.name)]
    size = policy.context_size if options.context is None else options.context
    return source, draw_contexts(table, names, size, options.seed)


def _check_tasks(source: "EnvSource", trained_on: list[Any], overrides: dict[str, Any]) -> None:
    from lightning_rl.envs.tasks import read_tasks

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


def _live(source: "EnvSource") -> "EnvSource":
    """The recipe for a copy in a window: the environment's own, or else one that shows its frames."""
    import gymnasium as gym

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


def _play(
    policy: "Policy",
    source: "EnvSource",
    episodes: int,
    alone: bool,
    how: tuple[int, bool, int],
    contexts: list["Transitions"],
) -> list["Episode"]:
    from lightning_rl.evaluation.evaluator import MAX_COPIES, Evaluator

    # Each process takes a second to start. The number is fixed, as it decides the episodes' seeds.
    copies = 1 if alone else 4 if source.vectorization == "subprocess" else MAX_COPIES
    evaluator = Evaluator(policy, source, min(episodes, copies))
    try:
        return evaluator.play(episodes, *how, contexts=contexts)
    finally:
        evaluator.close()


def mean_interval(values: Sequence[float]) -> list[float] | None:
    """Student's 95% interval of the mean; None for a single value."""
    from scipy.special import stdtrit

    if len(values) < 2:
        return None
    half = float(stdtrit(len(values) - 1, 0.975)) * statistics.stdev(values) / math.sqrt(len(values))
    return [statistics.fmean(values) - half, statistics.fmean(values) + half]


def _label(result: dict[str, Any]) -> str:
    changes = [f"{name.rpartition('.')[2]}_{value}" for name, value in sorted(result["overrides"].items())]
    text = "_".join([result["checkpoint"], *["sampled"] * (not result["deterministic"]), *changes])
    label = re.sub(r"[^A-Za-z0-9.-]+", "_", text).strip("_.")
    return label if len(label) <= 60 else f"{label[:50]}_{hashlib.sha256(text.encode()).hexdigest()[:8]}"


def _describe(result: dict[str, Any]) -> str:
    metrics, interval = result["metrics"], result["interval"]
    changes = "".join(
        f", {name} {value}" for name, value in result["overrides"].items() if name != "data.env"
    )
    ends = [f"{n:g} {name[4:]}" for name, n in metrics.items() if name.startswith("end/") and n]
    lines = [
        f"Mean return {result['mean']:,.2f}"
        + (f" (95% interval {interval[0]:,.2f} to {interval[1]:,.2f})" if interval else "")
        + f" over {result['episodes']:,} episode{'s' * (result['episodes'] > 1)}.",
        f"  Policy:  {result['checkpoint']} checkpoint, step {result['step']:,}, "
        + ("deterministic" if result["deterministic"] else "sampled"),
        f"  In:      {result['env']}{changes}",
        f"  Returns: {metrics['return_min']:,.2f} to {metrics['return_max']:,.2f}, "
        f"median {metrics['return_median']:,.2f}",
        f"  Length:  {metrics['length']:,.1f} steps on average; ends: {', '.join(ends)}",
    ]
    if result["tasks"]:
        lines.append(
            f"  Tasks:   {', '.join(f'{name} {mean:,.2f}' for name, mean in result['tasks'].items())}"
        )
    if result["video"]:
        lines.append(f"  Video:   {result['video']}")
    return "\n".join(lines)
