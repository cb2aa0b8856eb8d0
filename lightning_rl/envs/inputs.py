"""Reading what a caller hands a policy: one observation or a batch, and perhaps a mask beside it."""

import warnings
from typing import Any

import numpy as np
from gymnasium.spaces import Tuple

from lightning_rl.envs.reading import (
    Arrays,
    EnvironmentFault,
    check_masks,
    check_values,
    read_mask,
    read_observation,
    split_observation,
)
from lightning_rl.spaces import MASK, Spaces


def read_input(spaces: Spaces, observation: Any, mask: object, acting: bool) -> tuple[Arrays, bool]:
    """A batch of checked arrays, and whether it came as one. Unless `acting`, no mask is owed."""
    if mask is not None and not spaces.masked:
        raise EnvironmentFault("it was trained without action masks")
    if spaces.masked and acting and mask is None and not spaces.mask_leaves:
        warnings.warn("This policy was trained with action masks; pass action_masks.", stacklevel=5)
    with_info = isinstance(observation, tuple) and len(observation) == 2 and isinstance(observation[1], dict)
    if with_info and not isinstance(spaces.observation.space, Tuple):
        raise EnvironmentFault("pass the observation alone, without reset()'s info")
    batch, width = _batch_of(spaces, observation), sum(spaces.choices)
    arrays = read_observation(spaces, observation, np.ones((*batch, width), bool), batch)
    if mask is not None:
        arrays[MASK] &= _mask_beside(spaces, mask, batch)
    arrays = arrays if batch else {name: array[None] for name, array in arrays.items()}
    check_values(spaces, arrays)
    if spaces.masked and acting:
        check_masks(spaces, arrays[MASK], np.ones(len(arrays[MASK]), bool))
    return arrays, bool(batch)


def _batch_of(spaces: Spaces, observation: Any) -> tuple[int, ...]:
    """It is a batch if every part has an axis more than its space."""
    parts, leaves = split_observation(spaces.observation, observation), spaces.inputs or spaces.mask_leaves
    shapes = [np.shape(parts[leaf.name]) for leaf in leaves]
    more = all(len(shape) > len(leaf.shape) for shape, leaf in zip(shapes, leaves, strict=True))
    return shapes[0][:1] if more else ()


def _mask_beside(spaces: Spaces, mask: object, batch: tuple[int, ...]) -> np.ndarray:
    """A mask for each observation, or one for all."""
    try:
        return read_mask(spaces, mask, batch)
    except EnvironmentFault as error:
        try:
            return read_mask(spaces, mask)
        except EnvironmentFault:
            raise error from None
