"""Narrowing an action space, as `--data.action_bounds` asks."""

import numpy as np
from gymnasium import spaces

from lightning_rl.errors import ConfigError
from lightning_rl.spaces.layout import Layout


def narrowed(action: spaces.Space, low: float, high: float) -> spaces.Space:
    """Each Box within `low` and `high`, and still within its own bounds."""
    if all(leaf.kind == "discrete" for leaf in Layout(action).leaves):
        raise ConfigError(f"--data.action_bounds needs continuous actions, and these are {action}.")
    return _narrowed(action, low, high)


def _narrowed(space: spaces.Space, low: float, high: float) -> spaces.Space:
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, _narrowed(part, low, high)) for key, part in space.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(_narrowed(part, low, high) for part in space)
    if not isinstance(space, spaces.Box):
        return space
    least, most = (
        np.maximum(space.low, low).astype(space.dtype),
        np.minimum(space.high, high).astype(space.dtype),
    )
    if (least > most).any():
        raise ConfigError(f"--data.action_bounds from {low:g} to {high:g} lies outside {space}.")
    return spaces.Box(least, most, dtype=least.dtype.type)
