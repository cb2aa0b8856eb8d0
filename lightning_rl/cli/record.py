"""`record`: write a Minari data set."""

import re
import shlex
import statistics
from pathlib import Path
from typing import TYPE_CHECKING

from lightning_rl.cli import program
from lightning_rl.cli.common.options import (
    ENV_HELP,
    add_checkpoint_options,
    add_env_options,
    add_store_option,
    checkpoint_name,
    parse_with_env,
)
from lightning_rl.cli.common.parser import Parser, count, whole
from lightning_rl.config.files import parse_yaml
from lightning_rl.errors import ConfigError

if TYPE_CHECKING:
    from minari import MinariDataset

POLICIES_HELP = """\
each POLICY is one of these, and several give a mixed data set:
  RUN                           a run folder, a checkpoint file or an MLflow run id
  random                        uniformly random actions
  module:function               a function from an observation to an action
  '{policy: RUN, share: 3}'     any of those, with its own share, noise, epsilon, sticky or sampled

the environment (default: the first run's):
"""


def parser() -> Parser:
    parser = Parser("record", "POLICY... --output NAME [OPTIONS]", POLICIES_HELP + ENV_HELP)
    add = parser.add_argument
    add("policies", nargs="+", metavar="POLICY", help="the policies that act, in the forms below")
    add(
        "--output",
        required=True,
        metavar="NAME",
        help="a Minari id that ends in a version, such as `arm/mixed-v0`, for Minari's own store; or else "
        "a folder. It must not exist yet",
    )
    add(
        "--episodes",
        type=count,
        default=100,
        metavar="N",
        help="the number of episodes, which the policies divide by their shares. With --data.tasks, it is "
        "per task; default: 100",
    )
    add(
        "--noise",
        type=float,
        default=0.0,
        metavar="X",
        help="the standard deviation of Gaussian noise on continuous actions, in units where their bounds "
        "are ±1; default: 0.0",
    )
    add(
        "--epsilon",
        type=float,
        default=0.0,
        metavar="P",
        help="the probability of a uniformly random action; default: 0.0",
    )
    add(
        "--sticky",
        type=float,
        default=0.0,
        metavar="P",
        help="the probability of repeating the previous action, which carries random play further; "
        "default: 0.0",
    )
    add(
        "--sampled", action="store_true", help="sample a run's actions, instead of taking the most likely one"
    )
    add("--seed", type=whole, default=0, metavar="N", help="the seed of the episodes; default: 0")
    add(
        "--max_steps",
        type=count,
        metavar="N",
        help="truncate an episode after this many steps; default: 10,000",
    )
    add_checkpoint_options(parser)
    add_store_option(parser)
    add_env_options(parser)
    return parser


def main(args: list[str]) -> None:
    options = parse_with_env(parser(), args)
    from lightning_rl.data.collect.whole_episodes import MAX_EPISODE_STEPS
    from lightning_rl.data.datasets.recording import record
    from lightning_rl.policies.behaviour import RANDOM
    from lightning_rl.runs.environment import run_source
    from lightning_rl.runs.loading import build_policy, load_checkpoint

    shared = {name: getattr(options, name) for name in ("noise", "epsilon", "sticky", "sampled")}
    behaviours, names, settings = [], [], []
    for text in options.policies:
        given = shared | (
            parse_yaml(text, text, "data.dataset.policies") if text.startswith("{") else {"policy": text}
        )
        names.append(name := str(given.setdefault("policy", RANDOM)))
        if name != RANDOM and not _names_function(name):
            checkpoint_name(name, options.checkpoint)  # Refuses a choice that a file would ignore.
            saved = load_checkpoint(name, options.checkpoint or "last", options.tracking_uri)
            given["policy"] = build_policy(saved, options.trust_code)
            if given["policy"].infers_task:
                raise ConfigError(f"{name} needs context. From Python, call its adapt() and then record().")
            settings.append(saved["config"]["data"])
        behaviours.append(given)
    source = run_source(settings[0] if settings else {}, options.overrides, options.trust_code)
    max_steps = MAX_EPISODE_STEPS if options.max_steps is None else options.max_steps
    dataset = record(options.output, source, behaviours, options.episodes, options.seed, max_steps)
    print(_describe(dataset, names, options.output), flush=True)


def _names_function(name: str) -> bool:
    return bool(re.fullmatch(r".+:[A-Za-z_]\w*", name)) and not Path(name).expanduser().exists()


def _describe(dataset: "MinariDataset", names: list[str], output: str) -> str:
    notes = list(dataset.storage.get_episode_metadata(dataset.episode_indices))
    lines = [f"Recorded {dataset.total_episodes:,} episodes with {dataset.total_steps:,} steps."]
    for part, name in enumerate(names):
        returns = [note["rewards_sum"] for note in notes if note["behaviour"] == part]
        lines.append(
            f"  Policy:  {name}: {len(returns):,} episodes, mean return {statistics.fmean(returns):,.2f}"
        )
    lines.append(f"  Folder:  {dataset.storage.data_path.parent}")
    lines.append(f"  Next:    {program()} --model IQL --data.dataset {shlex.quote(output)}")
    return "\n".join(lines)
