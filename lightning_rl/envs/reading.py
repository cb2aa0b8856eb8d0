"""Reading what an environment returns, strictly enough that nothing is silently misread."""

import numbers
import traceback
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from lightning_rl.errors import TrainingError
from lightning_rl.spaces import MASK, Layout, Leaf, Spaces, label

Arrays = dict[str, np.ndarray]
LOG_PREFIX = "log/"
END_REASON = "end_reason"


class EnvironmentFault(TrainingError):
    """The environment raised, or returned something unusable. The collector's caller adds the step."""


def fault_from(error: Exception) -> EnvironmentFault:
    if isinstance(error, EnvironmentFault):
        return error
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return EnvironmentFault(
        f"{type(error).__name__}: {error} ({Path(frame.filename).name}, line {frame.lineno})"
    )


def is_scalar(value: Any) -> bool:
    return isinstance(value, numbers.Real | np.bool_) or (isinstance(value, np.ndarray) and value.size == 1)


def mask_method(env: gym.Env) -> Any:
    """A function that gives the environment's `action_masks`, be that a method or an attribute."""

    def read() -> Any:
        found = env.get_wrapper_attr("action_masks")
        return found() if callable(found) else found

    return read if env.has_wrapper_attr("action_masks") else None


def find_spaces(observation: gym.Space, action: gym.Space, offers_mask: bool, use_masks: bool) -> Spaces:
    layout = Layout(observation)
    in_observation = any(leaf.name == MASK for leaf in layout.leaves)
    return Spaces(layout, Layout(action), use_masks and (offers_mask or in_observation))


def read_observation(
    spaces: Spaces, observation: Any, mask: Any = None, batch: tuple[int, ...] = ()
) -> Arrays:
    """Copies of an observation's arrays, as environments may reuse theirs. `batch` leads their shape."""
    layout = spaces.observation
    try:
        parts = layout.flatten(observation)
    except (KeyError, IndexError, TypeError):
        raise EnvironmentFault(f"its observation does not have the structure of {layout.space}") from None
    arrays = {}
    for leaf, part in zip(layout.leaves, parts, strict=True):
        if spaces.masked and leaf.name == MASK:
            mask = part
        else:
            arrays[leaf.name] = _read_leaf(leaf, part, batch + leaf.shape)
    if spaces.masked:
        if mask is None:
            raise EnvironmentFault("it gave an action mask at first, and now gives none")
        # One array per choice, as MultiDiscrete.sample takes.
        if isinstance(mask, tuple | list) and not batch:
            mask = np.concatenate([np.ravel(part) for part in mask])
        mask = np.array(mask, bool).reshape(*batch, -1)
        if mask.shape[-1] != sum(spaces.choices):
            raise EnvironmentFault(
                f"its action mask has {mask.shape[-1]} entries for {sum(spaces.choices)} options"
            )
        arrays[MASK] = mask
    return arrays


def _read_leaf(leaf: Leaf, part: Any, shape: tuple[int, ...]) -> np.ndarray:
    array = np.asarray(part)
    if array.shape != shape:
        if array.size != 1 or np.prod(shape) != 1:
            raise EnvironmentFault(f"{label(leaf.path)} has shape {array.shape}, but its space says {shape}")
        array = array.reshape(shape)
    if array.dtype == leaf.stored_dtype:
        return array.copy()
    with np.errstate(invalid="ignore", over="ignore"):
        stored = array.astype(leaf.stored_dtype)
    if stored.dtype.kind != "f" and (stored != array).any():
        raise EnvironmentFault(f"{label(leaf.path)} holds values that its space's {leaf.dtype} cannot")
    return stored


def check_values(spaces: Spaces, arrays: Arrays) -> None:
    """Refuse a batch with a NaN, an infinity or a discrete value outside its space."""
    for leaf in spaces.inputs:
        array = arrays[leaf.name]
        if leaf.kind == "discrete":
            check_all(
                (array >= leaf.low) & (array <= leaf.high), array, label(leaf.path), " outside its space"
            )
        elif array.dtype.kind == "f" and not np.isfinite(array).all():
            check_all(np.isfinite(array), array, label(leaf.path))


def check_all(good: np.ndarray, values: np.ndarray, what: str, why: str = "") -> None:
    if not good.all():
        where = tuple(np.argwhere(~good)[0])
        raise EnvironmentFault(f"the {what} of copy {where[0]} holds {values[where]}{why}")


def check_masks(spaces: Spaces, mask: np.ndarray, acting: np.ndarray) -> None:
    starts = np.cumsum([0, *spaces.choices[:-1]])
    stuck = ~np.logical_or.reduceat(mask, starts, axis=1).all(1) & acting
    if stuck.any():
        raise EnvironmentFault(
            f"the action mask of copy {stuck.argmax()} allows nothing, and its episode goes on"
        )
