"""Where an agent is, for measuring coverage. Policies never see it."""

import sys
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np

from lightning_rl.envs.reading import LOG_PREFIX

if TYPE_CHECKING:
    from minigrid.minigrid_env import MiniGridEnv

#: The key of `info` that holds (x, y).
POSITION = "position"
#: Positions travel to the collector as two logged values, which every way of batching can carry.
COLUMNS = (f"{LOG_PREFIX}lightning_rl.x", f"{LOG_PREFIX}lightning_rl.y")
#: A MiniGrid may draw other walls for each episode.
LAYOUTS = 20


def coordinates(position: Any, batch: tuple[int, ...] = ()) -> dict[str, Any]:
    """The first two numbers, by `COLUMNS`; a lone one has y = 0. Nothing if the key means something else."""
    try:
        if batch and getattr(position, "dtype", None) == np.dtype(object):  # How Gymnasium batches tuples.
            unknown = np.full(np.shape(next(row for row in position if row is not None)), np.nan)
            position = [unknown if row is None else row for row in position]
        numbers = np.asarray(position, float).reshape(*batch, -1).T
        return dict(
            zip(COLUMNS, (numbers[0], numbers[1] if len(numbers) > 1 else 0 * numbers[0]), strict=True)
        )
    except (TypeError, ValueError, IndexError, StopIteration):
        return {}


def minigrid_of(env: object) -> "MiniGridEnv | None":
    """The MiniGrid inside the wrappers, if any."""
    module, inner = sys.modules.get("minigrid.minigrid_env"), getattr(env, "unwrapped", None)
    return inner if module and isinstance(inner, module.MiniGridEnv) else None


def floor_plan(env: gym.Env) -> np.ndarray | None:
    """For a MiniGrid, which cells are not walls in some episode, as [x, y]."""
    if (inner := minigrid_of(env)) is None:
        return None
    free = np.zeros((inner.height, inner.width), bool)
    for seed in range(LAYOUTS):
        env.reset(seed=seed)
        free |= np.reshape([cell is None or cell.type != "wall" for cell in inner.grid.grid], free.shape)
    return free.T


def overlay(plans: list[np.ndarray]) -> np.ndarray:
    """The cells that are free in any of several floor plans."""
    free = np.zeros(np.max([plan.shape for plan in plans], 0), bool)
    for plan in plans:
        free[: plan.shape[0], : plan.shape[1]] |= plan
    return free
