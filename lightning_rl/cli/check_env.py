"""`check-env`: check an environment, and measure its speed and a random policy's score."""

import argparse
import json
import shlex
import sys
import textwrap
from typing import Any

from lightning_rl.cli import program
from lightning_rl.cli.common.options import ENV_HELP, add_env_options, parse_with_env
from lightning_rl.cli.common.parser import Parser, count, number, repeats
from lightning_rl.cli.common.results import Results, add_result_options, chatter_to_stderr
from lightning_rl.config.files import flatten
from lightning_rl.config.layers import apply_layer, flag_value
from lightning_rl.config.schema import Positive
from lightning_rl.errors import ConfigError


def parser() -> Parser:
    epilog = f"the environment:\n{ENV_HELP}\n\nIt exits with 1 if it finds an error."
    parser = Parser("check-env", "ENV [OPTIONS]", epilog)
    add = parser.add_argument
    add(
        "env",
        nargs="?",
        metavar="ENV",
        help="the environment to check, named as for fit; default: --data.env",
    )
    add(
        "--episodes",
        type=repeats,
        default=20,
        metavar="N",
        help="the number of episodes of random play, or fewer if they take over 20 times --seconds; "
        "default: 20",
    )
    add(
        "--seconds",
        type=number(Positive),
        default=0.5,
        metavar="X",
        help="the duration of each speed measurement; default: 0.5",
    )
    add(
        "--max_envs",
        type=count,
        default=16,
        metavar="N",
        help="measure the speed of 1, 2, 4 and so on up to this many copies; default: 16",
    )
    add_result_options(parser)
    add_env_options(parser)
    return parser


def _parse(args: list[str]) -> argparse.Namespace:
    options = parse_with_env(parser(), args)
    options.env = options.env or options.overrides.get("data.env")
    if options.env is None or options.overrides.pop("data.env", options.env) != options.env:
        raise ConfigError(f"Name one environment, as in: {program()} check-env CartPole-v1")
    return options


def main(args: list[str]) -> None:
    options, config = _parse(args), dict[str, Any]()
    results = Results(options, f"check-env {options.env}")
    apply_layer(config, options.overrides | {"data.env": options.env})
    with chatter_to_stderr():
        from lightning_rl.evaluation.environment import examine
        from lightning_rl.runs.environment import make_source

        report = examine(make_source(config["data"]), options)
    text, data = _describe(report, options.overrides), json.dumps(report, indent=2)
    print(data if options.json else text, flush=True)
    results.publish(
        {"check_env.json": data.encode(), "check_env.txt": text.encode()},
        _metrics(report),
        params=flatten(config),
    )
    if not report["ok"]:
        sys.exit(1)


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
    if report["spaces"]:
        if agents := report.get("agents"):
            row("Agents:", "take turns" if agents["turn_based"] else "act at once")
        for name, spaces in (agents["policies"] if agents else {"": report["spaces"]}).items():
            if name:
                row(
                    "Policy:",
                    f"{name}, for {textwrap.shorten(', '.join(spaces['agents']), 80, placeholder=' …')}",
                )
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
