"""`check-env`: check an environment, and measure its speed and a random policy's score."""

import argparse
import contextlib
import json
import shlex
import statistics
import sys
import time
from collections import Counter
from typing import TYPE_CHECKING, Any

from lightning_rl.cli import program
from lightning_rl.cli.common.options import ENV_HELP, add_env_options, parse_with_env
from lightning_rl.cli.common.parser import Parser, count
from lightning_rl.cli.common.results import Results, add_result_options, chatter_to_stderr
from lightning_rl.config.files import flatten
from lightning_rl.config.layers import apply_layer, flag_value
from lightning_rl.errors import ConfigError, at_least, positive
from lightning_rl.runs.trust import make_source

if TYPE_CHECKING:
    from lightning_rl.envs.check.contract import Finding
    from lightning_rl.envs.source import EnvSource
    from lightning_rl.spaces import Spaces

RESUME_STEPS = 400
#: The random policy may play this many times as long as one speed measurement.
PLAY_SHARE = 20


def parser() -> Parser:
    epilog = f"the environment:\n{ENV_HELP}\n\nExits with 1 if it finds an error."
    parser = Parser("check-env", "ENV [OPTIONS]", epilog)
    add = parser.add_argument
    add("env", nargs="?", metavar="ENV", help="the same as --data.env")
    add("--episodes", type=count, default=20, metavar="N", help="of the random policy; default: 20")
    add("--seconds", type=float, default=0.5, metavar="X", help="per speed measurement; default: 0.5")
    add("--max_envs", type=count, default=16, metavar="N", help="the most copies to try; default: 16")
    add_result_options(parser)
    add_env_options(parser)
    return parser


def _parse(args: list[str]) -> argparse.Namespace:
    options = parse_with_env(parser(), args)
    options.env = options.env or options.overrides.get("data.env")
    if options.env is None or options.overrides.pop("data.env", options.env) != options.env:
        raise ConfigError(f"Name one environment, as in: {program()} check-env CartPole-v1")
    at_least(1, "", episodes=options.episodes, max_envs=options.max_envs)
    positive("", seconds=options.seconds)
    return options


def main(args: list[str]) -> None:
    options, config = _parse(args), dict[str, Any]()
    results = Results(options, f"check-env {options.env}")
    apply_layer(config, options.overrides | {"data.env": options.env})
    with chatter_to_stderr():
        report = _examine(make_source(config["data"]), options)
    text, data = _describe(report, options.overrides), json.dumps(report, indent=2)
    print(data if options.json else text, flush=True)
    results.publish(
        {"check_env.json": data.encode(), "check_env.txt": text.encode()},
        _metrics(report),
        params=flatten(config),
    )
    if not report["ok"]:
        sys.exit(1)


def _examine(source: "EnvSource", options: argparse.Namespace) -> dict[str, Any]:
    import gymnasium as gym

    from lightning_rl.envs.check.contract import check_contract, check_rendering, finding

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
    source: "EnvSource", options: argparse.Namespace, report: dict[str, Any], findings: list["Finding"]
) -> None:
    """Fill in `report` step by step, so that a failure keeps what was learned before it."""
    import lightning_rl
    from lightning_rl.config.registry import AGENTS
    from lightning_rl.envs.check.contract import Finding
    from lightning_rl.envs.check.resume import check_resume
    from lightning_rl.envs.check.speed import recommend, time_layouts
    from lightning_rl.evaluation.evaluator import CUT, open_spaces

    spaces = open_spaces(source)
    report["spaces"] = {
        "observation": " ".join(str(spaces.observation.space).split()),
        "action": " ".join(str(spaces.action.space).split()),
        "masked": spaces.masked,
    }
    report["algorithms"] = {name: getattr(lightning_rl, name).refusal(spaces) for name in AGENTS}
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
    source: "EnvSource", spaces: "Spaces", options: argparse.Namespace, rate: float
) -> dict[str, Any]:
    from lightning_rl.evaluation.evaluator import MAX_EPISODE_STEPS, Evaluator
    from lightning_rl.policies.random import RandomPolicy

    seconds = PLAY_SHARE * options.seconds
    max_steps = max(1, min(MAX_EPISODE_STEPS, int(rate * seconds)))
    with contextlib.closing(Evaluator(RandomPolicy(spaces), source, 1)) as evaluator:
        deadline, played = time.perf_counter() + seconds, evaluator.play(1, 0, False, max_steps)
        while len(played) < options.episodes and time.perf_counter() < deadline:
            played += evaluator.play(1, len(played), False, max_steps)
    returns = [episode.total_reward for episode in played]
    return {
        "episodes": len(played),
        "mean": statistics.fmean(returns),
        "std": statistics.stdev(returns) if len(returns) > 1 else None,
        "min": min(returns),
        "max": max(returns),
        "length": statistics.fmean(episode.length for episode in played),
        "ends": dict(Counter(episode.end_reason for episode in played)),
    }


def _metrics(report: dict[str, Any]) -> dict[str, float]:
    levels = [found["level"] for found in report["findings"]]
    metrics = {"errors": levels.count("error"), "warnings": levels.count("warning")}
    metrics["startup_seconds"] = report["startup_seconds"]
    for row in report["speed"] or ():
        metrics[f"steps_per_second/{row['vectorization']}_{row['num_envs']}"] = row["steps_per_second"]
    if report["speed"]:
        metrics["reset_seconds"] = report["speed"][0]["reset_seconds"]
    if report["resume"]:
        metrics["exact_resume"] = int(report["resume"]["exact"])
    if report["random"]:
        metrics |= {"random_return": report["random"]["mean"], "random_length": report["random"]["length"]}
    return {f"check/{name}": value for name, value in metrics.items()}


def _describe(report: dict[str, Any], flags: dict[str, Any]) -> str:
    lines = [f"{report['env']} {'passes the checks' if report['ok'] else 'has errors'}."]

    def row(heading: str, text: str) -> None:
        lines.append(f"  {heading:<14}{text}")

    for found in report["findings"]:
        row(f"{found['level'].capitalize()}:", found["message"])
    if spaces := report["spaces"]:
        row("Observations:", spaces["observation"])
        row("Actions:", spaces["action"] + ", masked" * spaces["masked"])
        row("Algorithms:", ", ".join(name for name, why in report["algorithms"].items() if why is None))
        for name, why in report["algorithms"].items():
            if why:
                row("", f"not {name}: {why.partition('. Use ')[0]}")
    if resume := report["resume"]:
        row("Resume:", "exact" if resume["exact"] else f"begins new episodes: {resume['reason']}")
    if video := report["video"]:
        row("Video:", "works" if video["works"] else f"none: {video['reason']}")
    if random := report["random"]:
        row(
            "Random play:",
            f"return {random['mean']:,.2f} ({random['min']:,.2f} to {random['max']:,.2f}) over "
            f"{random['episodes']} episode{'s' * (random['episodes'] > 1)} of {random['length']:,.1f} steps",
        )
    row("Start-up:", f"{report['startup_seconds']:.2f} s for the first copy, with its imports")
    if report["speed"]:
        lines += ["", f"  {'':<14}{'copies':>6}{'start-up':>11}{'reset':>12}{'steps/s':>11}"]
        for x in report["speed"]:
            times = f"{x['startup_seconds']:>9.2f} s{x['reset_seconds'] * 1000:>9.2f} ms"
            row(x["vectorization"], f"{x['num_envs']:>6}{times}{x['steps_per_second']:>11,.0f}")
    if report["ok"]:
        best = {f"data.{name}": value for name, value in report["recommended"].items()}
        words = ["--model", "PPO", "--data.env", report["env"]]
        for name, value in (flags | best).items():
            if (name, value) != ("data.vectorization", "in_process"):
                plain = isinstance(value, str) and flag_value(name, value) == value
                words += [f"--{name}", value if plain else json.dumps(value)]
        lines += ["", f"Train with: {program()} fit {shlex.join(words)}"]
    return "\n".join(lines)
