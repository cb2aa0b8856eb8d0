"""`evaluate`: score or watch a trained policy."""

import argparse
import hashlib
import json
import os
import re
import sys
from functools import partial
from pathlib import Path
from typing import Any

from lightning_rl.cli.common.options import (
    ENV_HELP,
    RUN_HELP,
    add_checkpoint_options,
    add_env_options,
    checkpoint_name,
    parse_with_env,
)
from lightning_rl.cli.common.parser import Parser, count, repeats, whole
from lightning_rl.cli.common.results import Results, add_result_options, chatter_to_stderr
from lightning_rl.config.layers import flag_value
from lightning_rl.errors import ConfigError

EPISODES, WATCHED_EPISODES = 20, 3
EPILOG = f"""\
the environment (default: the run's own):
{ENV_HELP}

The spaces must still suit the policy. Another --data.env inherits the run's arguments and wrappers, unless
you set them to null. The JSON has `mean`, `std`, `interval`, `returns`, `lengths`, `metrics` and the
conditions of the evaluation.
"""


def parser() -> Parser:
    parser = Parser("evaluate", "RUN [OPTIONS]", EPILOG)
    add = parser.add_argument
    add("run", metavar="RUN", help=RUN_HELP)
    add_checkpoint_options(parser)
    add(
        "--episodes",
        type=repeats,
        metavar="N",
        help="the number of episodes per task. Up to 20 are played at once, or 4 in subprocesses; default: "
        f"{EPISODES}, or {WATCHED_EPISODES} with --render",
    )
    add(
        "--seed",
        type=whole,
        default=0,
        metavar="N",
        help="chooses the episodes, from seeds that training does not use. Runs that are given the same "
        "seed meet the same episodes; default: 0",
    )
    add(
        "--max_steps",
        type=count,
        metavar="N",
        help="cut an episode off after this many steps; default: the run's --eval.max_steps",
    )
    add("--task", metavar="NAME", help="play only this task; default: the run's --eval.task, else every task")
    add(
        "--context",
        type=whole,
        metavar="N",
        help="for a meta-learner, the number of steps of each task that it is shown from the run's data "
        "set. It plays the unseen tasks, or the one in --task; default: the run's "
        "--model.context_size",
    )
    add(
        "--agents.opponents",
        dest="opponents",
        type=partial(flag_value, "agents.opponents"),
        metavar="LIST",
        help="for a run of self-play, the opponents to play against; default: the run's own",
    )
    acting = parser.add_mutually_exclusive_group().add_argument
    acting(
        "--deterministic",
        action="store_true",
        help="take the most likely action; default: as the run's --eval.deterministic says",
    )
    acting(
        "--sampled",
        action="store_true",
        help="act as when exploring; default: as the run's --eval.deterministic says",
    )
    add(
        "--video",
        type=Path,
        metavar="FILE",
        help="write the first episodes to a `.gif` or `.mp4` file; default: no video",
    )
    add("--video_episodes", type=count, metavar="N", help="the number of episodes in the video; default: 1")
    add(
        "--render",
        action="store_true",
        help="show the episodes live in a window. Unlike --video, it needs a display",
    )
    add_result_options(parser)
    add_env_options(parser)
    return parser


def _parse(args: list[str]) -> argparse.Namespace:
    options = parse_with_env(parser(), args)
    options.episodes = options.episodes or (WATCHED_EPISODES if options.render else EPISODES)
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
    from lightning_rl.core.policy import Policy
    from lightning_rl.evaluation.stored_run import evaluate_run, source_for
    from lightning_rl.runs.loading import build_policy, load_checkpoint

    saved = load_checkpoint(options.run, options.checkpoint or "last", uri)
    source = source_for(saved, options)
    if "agents" in saved:
        from lightning_rl.data.agents.stored import stored_team

        policy: Policy = stored_team(saved, source, options.trust_code, uri)
    else:
        policy = build_policy(saved, options.trust_code)
    if policy.infers_task:
        from lightning_rl.algorithms.meta_awac.contexts import stored_contexts

        source, contexts = stored_contexts(saved, source, policy, options)
        return evaluate_run(saved, source, policy, contexts, options)
    if options.context is not None:
        raise ConfigError("--context is for a meta-learner, and this policy takes none.")
    return evaluate_run(saved, source, policy, [], options)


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
    if "success_rate" in metrics:
        lines.append(f"  Success: {metrics['success_rate']:.1%} of the episodes")
    returns = {x.split("/")[1]: mean for x, mean in metrics.items() if x.startswith("policy/")}
    if len(returns) > 1 and "wins" not in metrics:
        lines.append(f"  Each:    {', '.join(f'{name} {mean:,.2f}' for name, mean in returns.items())}")
    for prefix in (x.removesuffix("wins") for x in metrics if re.fullmatch("opponent/.*/wins", x)):
        shares = ", ".join(f"{metrics[prefix + name]:.1%} {name}" for name in ("wins", "draws", "losses"))
        lines.append(f"  Against {prefix.split('/')[1]}: {shares}")
    if result["tasks"]:
        lines.append(
            f"  Tasks:   {', '.join(f'{name} {mean:,.2f}' for name, mean in result['tasks'].items())}"
        )
    if result["video"]:
        lines.append(f"  Video:   {result['video']}")
    return "\n".join(lines)
