"""Reading what an environment returns, strictly enough that nothing is silently misread."""

import math
import numbers
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from lightning_rl.backend.signals import is_signal_exit
from lightning_rl.errors import TrainingError, in_brief, notice_once
from lightning_rl.spaces import MASK, Layout, Leaf, Spaces, label
from lightning_rl.spaces.agent import MASK_LIKE
from lightning_rl.spaces.masks import BadMask

Arrays = dict[str, np.ndarray]
LOG_PREFIX = "log/"
END_REASON = "end_reason"
LATE_MASK = (
    "it gives an action mask, but reset() gave none at first. Give one from the start, or pass "
    "--data.action_masks false"
)


class EnvironmentFault(TrainingError):
    """The environment raised, or returned something unusable. The collector's caller adds the step."""


#: What an environment may raise. Its `sys.exit(0)` would pass an unfinished run off as a success.
FAULTS = (Exception, SystemExit)


def fault_from(error: BaseException) -> EnvironmentFault:
    if isinstance(error, EnvironmentFault):
        return error
    if is_signal_exit(error):
        raise error
    *callers, frame = traceback.extract_tb(error.__traceback__)
    while isinstance(error, SystemExit) and frame.name == "exit" and callers:
        frame = callers.pop()  # Weights & Biases wraps `sys.exit`, and it is the caller that matters.
    what = f"it called sys.exit({error})" if isinstance(error, SystemExit) else in_brief(error)
    return EnvironmentFault(f"{what} ({Path(frame.filename).name}, line {frame.lineno})")


def is_scalar(value: object) -> bool:
    return isinstance(value, numbers.Real | np.bool_) or (isinstance(value, np.ndarray) and value.size == 1)


def mask_method(env: gym.Env) -> Callable[[], Any] | None:
    """A function that gives the environment's `action_masks`, be that a method or an attribute."""

    def read() -> Any:
        found = env.get_wrapper_attr("action_masks")
        return found() if callable(found) else found

    return read if env.has_wrapper_attr("action_masks") else None


def find_spaces(
    observation: gym.Space, action: gym.Space, offers_mask: bool, use_masks: bool, like: Spaces | None = None
) -> Spaces:
    """`like` is what the weights that will read these spaces were trained on."""
    layout, actions = Layout(observation), Layout(action)
    depth = 1 if any(leaf.kind == "discrete" for leaf in actions.leaves) else None
    offered = offers_mask or any(leaf.path[:depth] == (MASK,) for leaf in layout.leaves)
    spaces = Spaces(layout, actions, use_masks and offered, heeds_masks=use_masks)
    if like is not None and spaces.masked and not (like.masked or like.heeds_masks):
        notice_once("The policy was trained without action masks, so it does not obey this environment's.")
    return spaces if like is None else spaces.like(like)


def remark_on_masks(spaces: Spaces, keys: set[Any]) -> None:
    """Name a key of `info`, or a method, that looks like a mask and is not taken for one."""
    for key in map(str, keys - {MASK} if spaces.expects_no_mask else ()):
        if MASK_LIKE.fullmatch(key.removesuffix("()")):
            what, name = (key, "action_masks()") if key.endswith("()") else (f"info[{key!r}]", repr(MASK))
            notice_once(f"The environment's {what} is not read. To have it obeyed as a mask, call it {name}.")


def read_observation(
    spaces: Spaces, observation: Any, mask: object = None, batch: tuple[int, ...] = ()
) -> Arrays:
    """Copies of an observation's arrays, as environments may reuse theirs. `batch` leads their shape.

    Training, evaluation and `predict` all read through this. `mask` is used if the observation holds none.
    """
    parts = split_observation(spaces.observation, observation)
    arrays = {leaf.name: _read_leaf(leaf, parts[leaf.name], batch) for leaf in spaces.inputs}
    if spaces.masked:
        arrays[MASK] = (
            mask_within(spaces, parts, batch) if spaces.mask_leaves else read_mask(spaces, mask, batch)
        )
    return arrays


def split_observation(layout: Layout, observation: Any) -> dict[str, Any]:
    try:
        return {
            leaf.name: part for leaf, part in zip(layout.leaves, layout.flatten(observation), strict=True)
        }
    except (KeyError, IndexError, TypeError):
        raise EnvironmentFault(f"its observation does not have the structure of {layout.space}") from None


def read_mask(spaces: Spaces, mask: object, batch: tuple[int, ...] = ()) -> np.ndarray:
    if mask is None:
        raise EnvironmentFault("it gave an action mask at first, and now gives none")
    try:
        return spaces.read_mask(mask, batch)
    except BadMask as error:
        raise EnvironmentFault(f"its action mask {error}") from None


def mask_within(spaces: Spaces, parts: dict[str, Any], batch: tuple[int, ...]) -> np.ndarray:
    """The mask among an observation's parts, which are by their leaves' names."""
    if MASK in parts:
        return read_mask(spaces, parts[MASK], batch)
    try:
        sources = spaces.mask_sources
    except BadMask as error:
        raise EnvironmentFault(
            f"its action mask {error}. Mend it, or pass --data.action_masks false"
        ) from None
    given = [_shaped(leaf, parts[leaf.name], batch).reshape(*batch, leaf.size) for leaf in spaces.mask_leaves]
    flat = np.concatenate([*given, np.ones((*batch, 1), bool)], -1)
    return read_mask(spaces, flat[..., sources[np.argsort(spaces.read_mask.order)]], batch)


def masks_as_given(spaces: Spaces, mask: np.ndarray) -> Arrays:
    """Stored flags back in the environment's form: by the names of `mask_leaves`, or else flat."""
    if not spaces.mask_leaves:
        return {MASK: mask[..., np.argsort(spaces.mask_sources)]}
    batch, sizes = mask.shape[:-1], [leaf.size for leaf in spaces.mask_leaves]
    flat = np.ones((*batch, sum(sizes) + 1), bool)
    flat[..., spaces.mask_sources] = mask
    pieces = zip(spaces.mask_leaves, np.split(flat, np.cumsum(sizes), -1), strict=False)
    return {leaf.name: piece.reshape((*batch, *leaf.shape)) for leaf, piece in pieces}


def _shaped(leaf: Leaf, part: ArrayLike, batch: tuple[int, ...]) -> np.ndarray:
    array, shape = np.asarray(part), batch + leaf.shape
    if array.shape == shape:
        return array
    if leaf.size != 1 or array.size != math.prod(shape):  # A lone number may come in any shape.
        raise EnvironmentFault(f"{label(leaf.path)} has shape {array.shape}, but its space says {shape}")
    return array.reshape(shape)


def _read_leaf(leaf: Leaf, part: ArrayLike, batch: tuple[int, ...]) -> np.ndarray:
    array = _shaped(leaf, part, batch)
    if array.dtype == leaf.stored_dtype:
        return array.copy()
    with np.errstate(invalid="ignore", over="ignore"):
        stored = array.astype(leaf.stored_dtype, order="C")
    if stored.dtype.kind != "f" and (stored != array).any():
        raise EnvironmentFault(f"{label(leaf.path)} holds values that its space's {leaf.dtype} cannot")
    return stored


def check_values(spaces: Spaces, arrays: Arrays, whose: str = "") -> None:
    """Refuse a batch with a NaN, an infinity or a discrete value outside its space."""
    for leaf in spaces.inputs:
        array = arrays[leaf.name]
        if leaf.kind == "discrete":
            within = (array >= leaf.low) & (array <= leaf.high)
            check_all(within, array, label(leaf.path), " outside its space", whose)
        elif (
            array.dtype.kind == "f" and np.count_nonzero(np.isfinite(array)) < array.size
        ):  # `all` is slower.
            check_all(np.isfinite(array), array, label(leaf.path), whose=whose)


def check_all(good: np.ndarray, values: np.ndarray, what: str, why: str = "", whose: str = "") -> None:
    if not good.all():
        where = tuple(np.argwhere(~good)[0])
        raise EnvironmentFault(f"the {what} of {whose or f'copy {where[0]}'} holds {values[where]}{why}")


def has_options(spaces: Spaces, mask: np.ndarray) -> np.ndarray:
    """Which choices a batch of masks leaves any option, as [batch, choice]."""
    return np.logical_or.reduceat(mask, spaces.choice_starts, axis=1)


def check_masks(spaces: Spaces, mask: np.ndarray, acting: np.ndarray) -> None:
    stuck = ~has_options(spaces, mask).all(1) & acting
    if stuck.any():
        raise EnvironmentFault(
            f"the action mask of copy {stuck.argmax()} allows nothing, and its episode goes on"
        )


def forbidden(spaces: Spaces, mask: np.ndarray, action: np.ndarray) -> np.ndarray:
    """Which choices of a batch of flat actions their masks rule out, as [batch, choice]."""
    chosen = action[:, spaces.continuous :].astype(np.int64) + spaces.choice_starts
    return ~mask[np.arange(len(mask))[:, None], chosen]
