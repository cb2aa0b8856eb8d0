"""`sweep`: train over seeds and a grid of options. Also what `tune` shares with it."""

import argparse
import contextlib
import difflib
import itertools
import os
import shlex
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import yaml

from lightning_rl.cli import COMMANDS, fit, program
from lightning_rl.cli.options import Request, apply_layer, flag_value, read_request, split_flags
from lightning_rl.errors import ConfigError, LightningRLError, TrainingError, at_least
from lightning_rl.runs.folder import flatten
from lightning_rl.studies import configs
from lightning_rl.studies.launcher import Launcher, Recipe
from lightning_rl.studies.pool import Ask, BasePool, Pool
from lightning_rl.studies.ray_pool import RayPool

# The libraries too, since the fork server cannot find this package if it is neither installed nor here.
PRELOAD = ("lightning", "torchrl.collectors", "torch._dynamo", "lightning_rl.cli.lightning_cli")
MAX_RUNS = 10_000

EXAMPLE = """\
Every other option is fit's. The same command again trains only what is missing.

example:
  {program} sweep --config ppo/cartpole --seeds 5 --jobs 2 --grid model.lr=1e-3,3e-4
"""


class Parser(argparse.ArgumentParser):
    """A study's own options. What it does not know is left for `fit`."""

    def __init__(self, command: str, epilog: str) -> None:
        super().__init__(
            f"{program()} {command}",
            description=COMMANDS[command],
            epilog=epilog.replace("{program}", program()),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )

    def add_engine_options(self) -> None:
        """Those that `make_pool` reads."""
        add = self.add_argument
        add(
            "--jobs",
            type=int,
            default=1,
            metavar="N",
            help="runs at a time; they share the cores (default: 1)",
        )
        add("--engine", choices=("local", "ray"), default="local", help="where runs train (default: local)")
        add(
            "--ray_address",
            metavar="HOST:PORT",
            help="a Ray cluster to join, or auto (default: a private instance on 127.0.0.1)",
        )
        add("--ray_dashboard", action="store_true", help="serve the private Ray instance's dashboard")

    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message[0].upper()}{message[1:]}. See {self.prog} --help.")

    def split(self, args: list[str], replaced: dict[str, str]) -> tuple[argparse.Namespace, list[str]]:
        """Our options and `fit`'s. `replaced` maps those of `fit` that do not apply to what does."""
        options, rest = self.parse_known_args(args)
        for name, _ in split_flags(rest):
            if name in replaced:
                raise ConfigError(f"--{name} is for a single run. Use {replaced[name]}.")
            if name == "print_config" or name.endswith((".help", "help-all")):
                raise ConfigError(f"--{name} is an option of the fit command.")
            if close := difflib.get_close_matches(f"--{name}", self._option_string_actions, 1, 0.85):
                raise ConfigError(f"There is no option --{name}. Did you mean {close[0]}?")
        return options, rest


def main(args: list[str]) -> None:
    parser = Parser("sweep", EXAMPLE)
    parser.usage = "%(prog)s [--config PRESET_OR_FILE] [FIT OPTIONS] [OPTIONS]"
    add = parser.add_argument
    add("--seeds", type=int, default=5, metavar="N", help="runs of each variant (default: 5)")
    add("--first_seed", type=int, default=0, metavar="N", help="seeds count up from here (default: 0)")
    parser.add_engine_options()
    add(
        "--grid",
        action="append",
        default=[],
        metavar="OPTION=A,B",
        help="values to try for an option of fit; may repeat, for every combination",
    )
    add("--sweep_dir", type=Path, metavar="PATH", help="default: under mlruns/sweeps/, named by the options")
    options, rest = parser.split(args, {"seed": "--seeds and --first_seed", "run_dir": "--sweep_dir"})
    at_least(1, "", seeds=options.seeds, jobs=options.jobs)
    at_least(0, "", first_seed=options.first_seed)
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
        from lightning_rl.studies.sweep import Variant, sweep
        from lightning_rl.studies.tables import Table, print_table

        result = sweep(launcher, path, [Variant(*recipe) for recipe in recipes], seeds)
    if result.scores:
        rows = [[label or "all runs", str(score)] for label, score in result.scores.items()]
        print_table(Table("Final evaluation return", ["Variant", "IQM [95% interval]"], rows))
    print(f"  Folder:  {path}")
    if result.failures:
        name, reason = next(iter(result.failures.items()))
        raise TrainingError(
            f"{len(result.failures)} of {len(points) * len(seeds)} runs failed, and the same command "
            f"tries them again. The first was {name}: {reason}"
        )
    print(f"  Next:    {program()} compare {shlex.quote(str(path))}")


def read_grid(entries: list[str]) -> dict[str, list[str]]:
    """Each option's values, as they would be typed. A comma inside brackets or quotes does not split."""
    grid = {}
    for entry in entries:
        name, _, text = entry.removeprefix("--").partition("=")
        listed = f"[{text}]"
        try:
            tree: Any = yaml.compose(listed, yaml.SafeLoader)
            nodes = tree.value if isinstance(tree, yaml.SequenceNode) else []
            values = [listed[node.start_mark.index : node.end_mark.index] for node in nodes]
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


def make_pool(options: argparse.Namespace, runs: int) -> BasePool:
    size = min(options.jobs, runs)
    if options.engine == "ray":
        return RayPool(size, PRELOAD, options.ray_address, options.ray_dashboard)
    if options.ray_address is not None or options.ray_dashboard:
        raise ConfigError(f"--ray_{'dashboard' if options.ray_dashboard else 'address'} needs --engine ray.")
    return Pool(size, PRELOAD)


@contextlib.contextmanager
def launching(pool: BasePool, extra: list[str]) -> Iterator[Launcher]:
    """A launcher of `fit`. Enter it before importing much, so that its imports overlap ours."""
    # NumPy sizes its thread pool on import, so this cannot wait for the job.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", str(pool.threads))
    try:
        with pool:
            yield Launcher(pool, partial(_check, extra), partial(_train, extra))
    except (KeyboardInterrupt, SystemExit):
        print("\nInterrupted. The same command resumes.", file=sys.stderr)
        raise


def _request(recipe: Recipe, extra: list[str]) -> Request:
    request = Request(extra=extra)
    for layer in recipe:
        apply_layer(request.config, layer)
    return request


def _check(extra: list[str], recipes: dict[str, Recipe], ask: Ask) -> dict[str, dict[str, Any]]:
    """In a job's process: build each recipe's parts and open its environment, without training."""
    resolved, spaces = {}, {}
    for label, recipe in recipes.items():
        try:
            cli = fit.parse(_request(recipe, extra))
            config = resolved[label] = cli.resolved()
            config["mlflow"]["tracking_uri"] = cli.config.mlflow.tracking_uri  # With its password.
            with tempfile.TemporaryDirectory() as scratch:
                cli.build(scratch)
            if (data := configs.digest(config["data"])) not in spaces:
                spaces[data] = cli.datamodule.probe_spaces()
            if reason := cli.algorithm.refusal(spaces[data]):
                raise ConfigError(f"{cli.algorithm.__name__} cannot serve {fit.subject(config)}: {reason}")
        except LightningRLError as error:
            raise ConfigError(f"With {label}: {error}" if label else str(error)) from None
    return resolved


def _train(extra: list[str], recipe: Recipe, threads: int, watched: bool, ask: Ask) -> None:
    """In a job's process: fit one run."""
    import torch
    from lightning.pytorch.callbacks import LambdaCallback

    from lightning_rl.runs.courier import Courier

    def watch(trainer: Any, algorithm: Any) -> None:
        def listen(metrics: dict[str, float], step: int) -> None:
            clock = algorithm.clock
            if "eval/return" in metrics and ask((step, clock.budget, metrics["eval/return"])):
                trainer.should_stop = True

        algorithm.listeners.append(listen)

    # A ceiling, under which the run still picks by its networks' size. --threads overrides it.
    torch.set_num_threads(min(threads, torch.get_num_threads()))
    request = _request(recipe, extra)
    if flatten(request.config).get("mlflow.enabled", True):
        Courier.warm_up()
    try:
        fit.fit(request, [LambdaCallback(on_fit_start=watch)] if watched else [])
    finally:
        Courier.dismiss_spare()
