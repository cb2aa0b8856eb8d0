"""Running `fit` in a pool of processes, for `sweep` and `tune`."""

import argparse
import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from lightning_rl.backend.processes import SLOW_IMPORTS
from lightning_rl.cli import fit
from lightning_rl.cli.common.parser import Parser, count
from lightning_rl.config.layers import Request, apply_layer
from lightning_rl.errors import ConfigError, LightningRLError
from lightning_rl.studies import configs
from lightning_rl.studies.launcher import Launcher, Recipe, Resolved
from lightning_rl.studies.pool import Ask, BasePool, Pool
from lightning_rl.studies.ray_pool import RayPool

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

    from lightning_rl.core.run import EvaluationResult

PRELOAD = (*SLOW_IMPORTS, "lightning_rl.cli.common.lightning_cli")
MAX_RUNS = 10_000


def add_engine_options(parser: Parser) -> None:
    """Those that `make_pool` reads."""
    add = parser.add_argument
    add(
        "--jobs",
        type=count,
        default=1,
        metavar="N",
        help="the number of runs that train at a time, each in its own process with its share of the "
        "cores; default: 1",
    )
    add(
        "--engine",
        choices=("process", "ray"),
        default="process",
        help="whether runs are local processes, or Ray tasks, which need the `ray` extra; default: process",
    )
    add(
        "--ray_address",
        metavar="HOST:PORT",
        help="the head of a Ray cluster to join, or `auto` for the one that this machine is in; default: a "
        "private instance on 127.0.0.1 that ends with the command",
    )
    add(
        "--ray_dashboard",
        action="store_true",
        help="serve the private Ray instance's dashboard, and print its address. It needs `ray[default]`",
    )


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


def _check(extra: list[str], recipes: dict[str, Recipe], ask: Ask) -> dict[str, Resolved]:
    """In a job's process: build each recipe's parts and open its environment, without training."""
    resolved, spaces = {}, {}
    for label, recipe in recipes.items():
        try:
            cli = fit.parse(_request(recipe, extra))
            config = cli.resolved()
            resolved[label] = Resolved(config, cli.defaults)
            config["mlflow"]["tracking_uri"] = cli.config.mlflow.tracking_uri  # With its password.
            with tempfile.TemporaryDirectory() as scratch:
                cli.build(scratch)
            if (data := configs.digest({key: config[key] for key in ("data", "agents")})) not in spaces:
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

    from lightning_rl.core.run import run_of

    def watch(trainer: "Trainer", _: object) -> None:
        run = run_of(trainer)

        def report(result: "EvaluationResult") -> None:
            if ask((result.step, run.clock.budget, run.clock.latest | dict(result.metrics))):
                trainer.should_stop = True

        run.evaluated.subscribe(report)

    # A ceiling, under which the run still picks by its networks' size. --threads overrides it.
    torch.set_num_threads(min(threads, torch.get_num_threads()))
    request = _request(recipe, extra)
    with fit.uploader_for(request):
        fit.fit(request, [LambdaCallback(on_fit_start=watch)] if watched else [])
