"""`sweep`: train over seeds and a grid of options."""

import itertools
import shlex
from pathlib import Path

import yaml

from lightning_rl.cli import program
from lightning_rl.cli.common.launching import MAX_RUNS, add_engine_options, launching, make_pool
from lightning_rl.cli.common.parser import Parser, count, whole
from lightning_rl.config.layers import flag_value, read_request
from lightning_rl.config.scalars import VERBATIM
from lightning_rl.errors import ConfigError, TrainingError, notices
from lightning_rl.studies import configs

EXAMPLE = """\
Every other option is passed to fit. Running the same command again trains only what is missing.

example:
  %(prog)s --config ppo/cartpole --seeds 5 --jobs 2 --grid model.lr=1e-3,3e-4
"""


def parser() -> Parser:
    parser = Parser("sweep", "[--config PRESET_OR_FILE] [FIT OPTIONS] [OPTIONS]", EXAMPLE)
    add = parser.add_argument
    add(
        "--seeds",
        type=count,
        default=5,
        metavar="N",
        help="the number of runs of each variant. A larger number extends the sweep; default: 5",
    )
    add(
        "--first_seed",
        type=whole,
        default=0,
        metavar="N",
        help="the seed of the first run, from which the others count up; default: 0",
    )
    add_engine_options(parser)
    add(
        "--grid",
        action="append",
        default=[],
        metavar="OPTION=A,B",
        help="the values to try for one option of fit. Repeat it to train every combination. More values "
        "extend the sweep; default: a single variant",
    )
    add(
        "--sweep_dir",
        type=Path,
        metavar="PATH",
        help="the sweep's folder, which holds `runs.csv` and `VARIANT/seed_N/`, or `seed_N/` with no grid; "
        "default: under `mlruns/sweeps/`, named after the options",
    )
    return parser


def main(args: list[str]) -> None:
    options, rest = parser().split(args, {"seed": "--seeds and --first_seed", "run_dir": "--sweep_dir"})
    grid = read_grid(options.grid)
    points = list(itertools.islice(itertools.product(*grid.values()), MAX_RUNS + 1))
    if len(points) * options.seeds > MAX_RUNS:
        raise ConfigError(f"That is more than {MAX_RUNS:,} runs. For a large grid, use tune.")
    base, recipes = read_request(rest), []
    for point in points:
        # Read now, so that editing a file while the sweep runs cannot change its later runs.
        request = read_request([*rest, *(f"--{k}={text}" for k, text in zip(grid, point, strict=True))])
        values = {name: flag_value(name, text) for name, text in zip(grid, point, strict=True)}
        recipes.append((values, [request.config]))
    name = configs.default_name(base.config, base.extra, list(grid))
    path = (options.sweep_dir or Path("mlruns", "sweeps", name)).expanduser()
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    with launching(make_pool(options, len(points) * len(seeds)), base.extra) as launcher:
        from lightning_rl.studies.comparison import FEW_RUNS
        from lightning_rl.studies.sweep import Variant, sweep
        from lightning_rl.studies.tables import Table, print_table

        result = sweep(launcher, path, [Variant(*recipe) for recipe in recipes], seeds)
    if result.scores:
        rows = [[label or "all runs", str(score)] for label, score in result.scores.items()]
        print_table(Table("Final evaluation return", ["Variant", "IQM [95% interval]"], rows))
        if 1 < len(seeds) < FEW_RUNS:
            notices.warning(f"With fewer than {FEW_RUNS} seeds, intervals come out too narrow.")
    print(f"  Folder:  {path}")
    if result.failures:
        name, reason = next(iter(result.failures.items()))
        raise TrainingError(
            f"{len(result.failures)} of {len(points) * len(seeds)} runs failed, and the same command "
            f"tries them again. The first was {name}: {reason}"
        )
    print(f"  Next:    {program()} compare {shlex.quote(str(path))}")


def _as_flag(name: str, node: yaml.Node, listed: str) -> str:
    if isinstance(node, yaml.ScalarNode) and VERBATIM.fullmatch(name):
        return node.value  # Such a flag would keep the quotes that protect a comma.
    return listed[node.start_mark.index : node.end_mark.index]


def read_grid(entries: list[str]) -> dict[str, list[str]]:
    """Each option's values, as they would be typed. A comma inside brackets or quotes does not split."""
    grid = {}
    for entry in entries:
        name, _, text = entry.removeprefix("--").partition("=")
        listed = f"[{text}]"
        try:
            tree = yaml.compose(listed, yaml.SafeLoader)
            nodes = tree.value if isinstance(tree, yaml.SequenceNode) else []
            values = [_as_flag(name, node, listed) for node in nodes]
        except (yaml.YAMLError, RecursionError):
            values = []
        if not (name and values):
            raise ConfigError(f"Cannot read --grid {entry}. Write it as in --grid model.lr=1e-3,3e-4.")
        if configs.within(name, ("seed", "run_dir", "mlflow")) or name.endswith("+"):
            hint = " Use --seeds and --first_seed." if name == "seed" else ""
            raise ConfigError(f"--grid cannot vary {name}.{hint}")
        if name in grid:
            raise ConfigError(f"--grid names {name} twice. List its values together, as in {name}=A,B.")
        if len({configs.show(flag_value(name, value)) for value in values}) < len(values):
            raise ConfigError(f"--grid {entry} lists a value twice.")
        grid[name] = values
    return dict(sorted(grid.items()))
