"""Which episodes are kept from training. Neighbouring steps are too alike to be split between the two."""

from dataclasses import replace

import numpy as np

from lightning_rl.data.datasets.table import Table
from lightning_rl.envs.source import EnvSource
from lightning_rl.errors import ConfigError, notices

EPISODE_SHARE, TASK_SHARE = 0.1, 0.2


def _count(share: float, total: int, unit: str) -> int:
    count = max(round(share * total), 1) if share else 0
    if count >= total:
        raise ConfigError(f"--data.holdout {share} leaves none of the {total:,} {unit}(s) to learn from.")
    return count


def hold_out_episodes(table: Table, share: float | None, evaluated: bool) -> np.ndarray:
    """A flag for each episode. It is the same for every seed, so that runs are judged on the same data."""
    total = len(table.ends)
    if share is None:
        share = 0 if evaluated or total == 1 else EPISODE_SHARE
        if total == 1 and not evaluated:
            notices.warning(f"{table.name} is one episode, so nothing is held out.")
    return np.random.default_rng(0).permutation(total) < _count(share, total, "episode")


def hold_out_tail(table: Table, share: float | None, evaluated: bool) -> int:
    """For steps that are not divided into episodes: the first of those that are held out, as one stretch."""
    if share is None:
        share = 0 if evaluated or len(table) == 1 else EPISODE_SHARE
    return len(table) - _count(share, len(table), "step")


def hold_out_tasks(table: Table, share: float | None) -> np.ndarray:
    """A flag for each episode, which is set in the last tasks."""
    if (table.task < 0).any():
        raise ConfigError(
            f"Meta-learning needs every episode's task, and {table.name} does not give it. Record with "
            "--data.tasks, or add a `tasks` array to the file."
        )
    total = len(table.tasks)
    return table.task >= total - _count(TASK_SHARE if share is None else share, total, "task")


def unseen_source(source: EnvSource, table: Table, held: np.ndarray) -> EnvSource:
    """The environment with only the tasks that are held out."""
    unseen = [table.tasks[place] for place in np.unique(table.task[held])]
    listed = {task.name: task for task in source.tasks}
    if not unseen:
        raise ConfigError("A meta-learner is evaluated on unseen tasks, and --data.holdout 0 leaves none.")
    if source.task_id:
        raise ConfigError("A meta-learner infers its task from context, so --data.task_id must be false.")
    if missing := [name for name in unseen if name not in listed]:
        raise ConfigError(
            f"The unseen tasks are evaluated, so --data.tasks must list them. It lacks {', '.join(missing)}."
        )
    return replace(source, tasks=[listed[name] for name in unseen])
