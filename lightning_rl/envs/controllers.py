"""Scripted policies, for the presets that record their own data or need an exact opponent."""

import functools
import random
from collections.abc import Mapping

import numpy as np

#: The rows, columns and diagonals of tic-tac-toe, as sets of cells.
LINES = [frozenset(map(int, line)) for line in ("012", "345", "678", "036", "147", "258", "048", "246")]


def swing_up(observation: np.ndarray) -> np.ndarray:
    """Return a torque for Pendulum-v1 that swings the pendulum up and then balances it.

    Args:
        observation: The cosine and sine of the angle, and the angular velocity.
    """
    cos, sin, speed = observation.tolist()
    if cos > 0.85:
        torque = -10 * np.arctan2(sin, cos) - 2 * speed
    else:
        missing = 15 * (1 - cos) - speed**2 / 2
        torque = np.copysign(1, speed) * missing
    return np.clip([torque], -2, 2)


def minimax(observation: Mapping[str, np.ndarray]) -> int:
    """Return an optimal move in PettingZoo's tic-tac-toe, chosen at random if there are several.

    Args:
        observation: The observation of the agent whose turn it is.
    """
    planes = observation["observation"].reshape(9, 2).T
    values = _move_values(*(frozenset(np.flatnonzero(plane).tolist()) for plane in planes))
    return random.choice([cell for cell, value in values.items() if value == max(values.values())])


@functools.cache
def _move_values(own: frozenset[int], other: frozenset[int]) -> dict[int, int]:
    """For each free cell: 1, 0 or −1, if taking it wins, draws or loses under best play."""
    return {
        cell: 1
        if any(line <= own | {cell} for line in LINES)
        else -max(_move_values(other, own | {cell}).values(), default=0)
        for cell in range(9)
        if cell not in own | other
    }
