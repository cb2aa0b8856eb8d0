"""The steps of a task that a meta-learner is shown before it plays."""

import argparse
from collections.abc import Sequence
from typing import Any

import numpy as np

from lightning_rl.core.batches import ReplayNeeds, Transitions
from lightning_rl.core.policy import Policy
from lightning_rl.data.datasets.sampling import Sampler
from lightning_rl.data.datasets.splitting import hold_out_tasks, unseen_source
from lightning_rl.data.datasets.table import Table
from lightning_rl.envs.seeding import derive_seed
from lightning_rl.envs.source import EnvSource
from lightning_rl.errors import ConfigError
from lightning_rl.runs.environment import recipe_code, run_source


def draw_contexts(table: Table, tasks: Sequence[str], size: int, seed: int) -> list[Transitions]:
    """`size` single steps of each named task. For one seed, fewer steps are the first of more."""
    contexts: list[Transitions] = []
    for name in tasks:
        if name not in table.tasks:
            raise ConfigError(f"{table.name} has no episodes of the task {name} to take context from.")
        place = table.tasks.index(name)
        own = Sampler(
            table, np.flatnonzero(table.task == place), ReplayNeeds(size, 1.0), derive_seed(seed, place)
        )
        contexts += own.batches(1)
    return contexts


def stored_contexts(
    saved: dict[str, Any], source: EnvSource, policy: Policy, options: argparse.Namespace
) -> tuple[EnvSource, list[Transitions]]:
    """For `evaluate`: the unseen tasks, or the one asked for, with context from the run's data set."""
    from lightning_rl.data.datasets.opening import open_table  # Other runs need not import Minari.

    data = saved["config"]["data"]
    if (code := recipe_code(data["dataset"])) and not options.trust_code:
        raise ConfigError(
            f"This checkpoint names code to import: {', '.join(code)}. If you trust it, pass --trust_code."
        )
    recorded_in = run_source(data, {}, options.trust_code) if isinstance(data["dataset"], dict) else source
    table = open_table(data["dataset"], recorded_in, policy.spaces, columns=data.get("columns"))
    if table.fingerprint != saved["dataset"]:
        raise ConfigError(f"{table.name} has changed since the run, so it cannot say which tasks are unseen.")
    if source.only_task is None and "data.tasks" not in options.overrides:
        source = unseen_source(source, table, hold_out_tasks(table, data["holdout"]))
    names = [task.name for task in source.tasks if source.only_task in (None, task.name)]
    size = policy.options["context_size"] if options.context is None else options.context
    return source, draw_contexts(table, names, size, options.seed)
