"""Action masks in every form that environments give them, as one row of flags per environment."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from lightning_rl.spaces.layout import MASK, Key, Layout, Leaf, Path, children, label, leaf_of, nest

Shape = tuple[int, ...]


class BadMask(ValueError):
    """Completes "its action mask …"."""


class _Part(NamedTuple):
    """An action space, or a part of one."""

    path: Path
    #: The number of options of each choice in it.
    counts: list[int]
    parts: dict[Key, "_Part"]

    @classmethod
    def of(cls, space: spaces.Space, path: Path = ()) -> "_Part":
        if (inner := children(space)) is None:
            leaf = leaf_of("", path, space)
            return cls(path, leaf.counts if leaf.kind == "discrete" else [], {})
        parts = {key: cls.of(child, (*path, key)) for key, child in inner.items()}
        return cls(path, [count for part in parts.values() for count in part.counts], parts)

    @property
    def of_what(self) -> str:
        return f" of {label(self.path, 'action')}" if self.path else ""


class MaskReader:
    """Gives the options' flags in the order of `action`. A mask that names no parts follows `declared`."""

    def __init__(self, action: Layout, declared: Layout) -> None:
        self._whole = _Part.of(declared.space)
        self.width = sum(self._whole.counts)
        given = [leaf for leaf in declared.leaves if leaf.kind == "discrete"]
        places = np.split(np.arange(self.width), np.cumsum([sum(leaf.counts) for leaf in given]))
        by_path = {leaf.path: place for leaf, place in zip(given, places, strict=False)}
        #: For each of our flags, its place in a flat mask.
        self.order = np.concatenate([by_path[leaf.path] for leaf in action.leaves if leaf.path in by_path])
        self._in_order = bool((self.order == np.arange(self.width)).all())

    def __call__(self, mask: Any, batch: Shape = ()) -> np.ndarray:
        if not (type(mask) is np.ndarray and mask.shape == (*batch, self.width) and mask.dtype != object):
            mask = _gather(self._whole, mask, batch)
        if mask.dtype != bool and (mask.dtype.kind not in "iuf" or not mask.min(initial=0) >= 0):
            # Such as a mask to add to logits, whose 0 allows and whose −inf forbids.
            raise BadMask("must hold true or 1 for a valid option, and false or 0 for the others")
        return mask.astype(bool) if self._in_order else mask[..., self.order].astype(bool, order="C")

    def sources(self, space: spaces.Space, leaves: Sequence[Leaf]) -> np.ndarray:
        """For each flag, its place among the numbers of an observation's mask `leaves`; −1 if always set."""
        # From 2, since `_gather` fills in 1 for a part with no mask.
        ends = np.cumsum([2, *(leaf.size for leaf in leaves)])
        numbered = {
            leaf.path: np.arange(start, start + leaf.size).reshape(leaf.shape)
            for leaf, start in zip(leaves, ends, strict=False)
        }
        return _gather(self._whole, nest(space, numbered)[MASK], ())[self.order] - 2


def _gather(action: _Part, mask: Any, batch: Shape) -> np.ndarray:
    """As [*batch, options], in the declared order. None allows all, as in Gymnasium's `sample`."""
    if mask is None:
        return np.ones((*batch, sum(action.counts)), bool)
    if isinstance(mask, Mapping):
        # A vector environment adds `_key`, which says which copies gave `key`.
        known = {*action.parts, *(f"_{key}" for key in action.parts if batch)}
        if unknown := [key for key in mask if key not in known]:
            raise BadMask(f"has a part {unknown[0]!r}, which {label(action.path, 'the action')} lacks")
        return _join([_gather(part, mask.get(key), batch) for key, part in action.parts.items()], batch)
    if _is_list(mask) and batch and len(mask) == batch[0]:
        try:
            return np.stack([_gather(action, row, batch[1:]) for row in mask])
        except BadMask:
            if not all(part is None or (isinstance(part, np.ndarray) and part.ndim > 1) for part in mask):
                raise  # Else it may be a batch for each choice.
    if _is_list(mask) and _names_parts(mask):
        if len(mask) != len(action.parts):
            raise BadMask(
                f"has {len(mask)} parts for the {len(action.parts)}{action.of_what or ' of an action'}"
            )
        pairs = zip(action.parts.values(), mask, strict=True)
        return _join([_gather(part, given, batch) for part, given in pairs], batch)
    return _flat(action, list(_arrays(mask)), batch)


def _flat(action: _Part, arrays: list[np.ndarray], batch: Shape) -> np.ndarray:
    rows, options = math.prod(batch), sum(action.counts)
    if (size := sum(array.size for array in arrays)) != rows * options or any(a.size % rows for a in arrays):
        raise BadMask(f"has {size / rows:g} entries for {options} options{action.of_what}")
    if rows > 1 and any(array.ndim > 1 and array.shape[: len(batch)] != batch for array in arrays):
        raise BadMask(f"has shape {arrays[0].shape}, and needs a row for each of {rows} environments")
    # Lines may hold whole choices, or divide them as a board's do, but must not straddle them.
    lines = [line for array in arrays for line in _lines(array, rows)]
    cuts, ends = set(itertools.accumulate(lines)), set(itertools.accumulate(action.counts))
    if not (cuts <= ends or ends <= cuts):
        raise BadMask(f"has parts of {lines} entries, but the choices{action.of_what} have {action.counts}")
    return _join([array.reshape(*batch, -1) for array in arrays], batch)


def _lines(array: np.ndarray, rows: int) -> list[int]:
    entries = array.size // rows
    line = min(array.shape[-1], entries) if array.ndim else 1
    return [line] * (entries // line) if line else []


def _is_list(mask: Any) -> bool:
    """An object array is how Gymnasium batches lists."""
    return isinstance(mask, list | tuple) or (
        isinstance(mask, np.ndarray) and mask.dtype == object and mask.ndim > 0
    )


def _names_parts(mask: Any) -> bool:
    """Whether it has a gap or a key anywhere, so that it must follow the action's structure."""
    return mask is None or isinstance(mask, Mapping) or (_is_list(mask) and any(map(_names_parts, mask)))


def _arrays(mask: Any) -> Iterator[np.ndarray]:
    if _is_list(mask) and not all(map(np.isscalar, mask)):
        for part in mask:
            yield from _arrays(part)
    else:
        yield np.asarray(list(mask) if _is_list(mask) else mask)


def _join(parts: list[np.ndarray], batch: Shape) -> np.ndarray:
    return np.concatenate([np.zeros((*batch, 0), bool), *parts], -1)
