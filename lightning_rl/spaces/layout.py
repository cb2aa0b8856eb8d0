"""The leaves of a nested space."""

import copy
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from gymnasium import spaces

from lightning_rl.errors import ConfigError
from lightning_rl.spaces.images import Channels, guess_channels, pixel_range

#: The keys of a Gymnasium goal environment's observation.
ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
MASK = "action_mask"
# Authors write the largest float when they mean "no bound".
UNBOUNDED = 1e10

Key = str | int
Path = tuple[Key, ...]


@dataclass(frozen=True)
class Leaf:
    """One array of a nested space. Box leaves are `box` or `image`; the integer spaces are `discrete`."""

    name: str
    path: Path
    kind: Literal["box", "image", "discrete"]
    low: np.ndarray
    high: np.ndarray
    binary: bool = False
    #: Not `none` for an image, or for bits that are read as one.
    channels: Channels = "none"

    @property
    def signature(self) -> tuple[object, ...]:
        """What a policy depends on. A Box's bounds may differ between an environment's variants."""
        values = self.kind == "discrete" and (self.low.tolist(), self.counts)
        return self.path, self.shape, self.channels, values

    @property
    def shape(self) -> tuple[int, ...]:
        return self.low.shape

    @property
    def size(self) -> int:
        return self.low.size

    @property
    def dtype(self) -> np.dtype:
        return self.low.dtype

    @cached_property
    def stored_dtype(self) -> np.dtype:
        """How observations are held: bytes stay bytes, and the rest take a type that torch computes with."""
        if self.dtype in (np.uint8, np.int8, np.bool_):
            return self.dtype
        return np.dtype(np.int64 if self.kind == "discrete" else np.float32)

    @property
    def counts(self) -> list[int]:
        """How many values each element of a discrete leaf takes."""
        return (self.high.astype(np.int64) - self.low.astype(np.int64) + 1).ravel().tolist()

    @property
    def bounded(self) -> np.ndarray:
        return (self.low.astype(float) > -UNBOUNDED) & (self.high.astype(float) < UNBOUNDED)


class Layout:
    """The leaves of a space, in its own order. Text has no numeric form and is listed in `skipped`.

    `channels` says how to read some of the leaves, in place of the guess.
    """

    def __init__(self, space: spaces.Space, channels: Mapping[Path, Channels] | None = None) -> None:
        self.space = space
        self.leaves: list[Leaf] = []
        self.skipped: list[str] = []
        for path, part in _walk(space, ()):
            if is_text(part):
                self.skipped.append(label(path))
            else:
                self.leaves.append(leaf_of(self._new_name(path), path, part, (channels or {}).get(path)))
        if not self.leaves:
            raise ConfigError(f"The space {space} holds no numbers. Add a wrapper that encodes it.")

    def like(self, other: "Layout") -> "Layout":
        """This space with its keys in the order of `other`'s, and the leaves that they share read alike."""
        mine = {leaf.path: leaf for leaf in self.leaves}
        channels = {
            theirs.path: theirs.channels
            for theirs in other.leaves
            if (leaf := mine.get(theirs.path)) and _comparable(leaf, theirs)
        }
        return Layout(_reordered(self.space, other.space), channels)

    def only(self, keys: Collection[str]) -> "Layout":
        """These keys of a Dict. Their leaves keep their names."""
        assert isinstance(self.space, spaces.Dict)
        part = copy.copy(self)
        part.space = spaces.Dict([(k, x) for k, x in self.space.items() if str(plain_key(k)) in keys])
        part.leaves = [leaf for leaf in self.leaves if str(leaf.path[0]) in keys]
        return part

    def _new_name(self, path: Path) -> str:
        # Keys may be anything, but names must suit TensorDict, ONNX and nn.Module.
        name = re.sub(r"[^0-9A-Za-z]+", "_", "_".join(map(str, path))).strip("_") or "observation"
        taken = {leaf.name for leaf in self.leaves} | (set() if path == (MASK,) else {MASK})
        while name in taken:
            name += "_"
        return name

    def flatten(self, value: Any) -> list[Any]:
        """The parts of one value, or of a batch in Gymnasium's form, in the order of `leaves`."""
        parts = []
        for leaf in self.leaves:
            part = value
            for key in leaf.path:
                part = part[key]
            parts.append(part)
        return parts

    def unflatten(self, parts: Sequence[Any]) -> Any:
        return _rebuild(self.space, iter(parts)) if self.leaves[0].path else parts[0]


def label(path: Path, root: str = "observation") -> str:
    """How a user would index a leaf, for messages."""
    return root + "".join(f"[{key!r}]" for key in path)


def children(space: spaces.Space) -> dict[Key, spaces.Space] | None:
    """The parts of a Dict or a Tuple; None for a leaf."""
    if isinstance(space, spaces.Dict):
        return {plain_key(key): child for key, child in space.spaces.items()}
    return dict(enumerate(space.spaces)) if isinstance(space, spaces.Tuple) else None


def nest(space: spaces.Space, parts: Mapping[Path, Any], path: Path = ()) -> Any:
    """Leaves, by their paths, in the structure of a space. What they lack is left out, or None in a Tuple."""
    if (inner := children(space)) is None:
        return parts.get(path)
    built = {key: nest(child, parts, (*path, key)) for key, child in inner.items()}
    if not (given := {key: part for key, part in built.items() if part is not None}):
        return None
    return given if isinstance(space, spaces.Dict) else tuple(built.values())


def _walk(space: spaces.Space, path: Path) -> Iterator[tuple[Path, spaces.Space]]:
    if (inner := children(space)) is None:
        yield path, space
    for key, child in (inner or {}).items():
        yield from _walk(child, (*path, key))


def _reordered(space: spaces.Space, model: spaces.Space | None) -> spaces.Space:
    if model is None or not (mine := children(space)) or not (theirs := children(model)):
        return space
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(_reordered(child, theirs.get(key)) for key, child in mine.items())
    assert isinstance(space, spaces.Dict)
    # The keys that both have trade places, and the others keep theirs.
    shared, own = (key for key in theirs if key in mine), dict(zip(mine, space.spaces, strict=True))
    keys = [next(shared) if key in theirs else key for key in mine]
    return spaces.Dict([(own[key], _reordered(mine[key], theirs.get(key))) for key in keys])


def _comparable(mine: Leaf, theirs: Leaf) -> bool:
    """Whether `mine` can be read as `theirs` is. Bounds that do not say "pixels" do not suit one that did."""
    if mine.shape != theirs.shape or (mine.kind == "discrete", mine.binary) != (
        theirs.kind == "discrete",
        theirs.binary,
    ):
        return False
    return theirs.channels == "none" or pixel_range(mine.low, mine.high) == pixel_range(
        theirs.low, theirs.high
    )


def _rebuild(space: spaces.Space, parts: Iterator[Any]) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _rebuild(child, parts) for key, child in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_rebuild(child, parts) for child in space.spaces)
    return next(parts)


def is_text(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Text) or (space.dtype is not None and space.dtype.kind == "U")


def leaf_of(name: str, path: Path, space: spaces.Space, channels: Channels | None = None) -> Leaf:
    if isinstance(space, spaces.Box):
        low, high = np.asarray(space.low), np.asarray(space.high)
        channels = channels or guess_channels(low, high)
        return Leaf(name, path, "box" if channels == "none" else "image", low, high, channels=channels)
    if isinstance(space, spaces.MultiBinary):
        zeros = np.zeros(space.shape, space.dtype)
        return Leaf(name, path, "discrete", zeros, zeros + 1, binary=True, channels=channels or "none")
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
        low = np.asarray(space.start, space.dtype)
        return Leaf(name, path, "discrete", low, np.asarray(low + (counts - 1), space.dtype))
    raise ConfigError(
        f"{label(path, 'space')} is a {type(space).__name__}, which has no fixed size. Use Box, Discrete, "
        "MultiDiscrete, MultiBinary, Tuple or Dict, or add a wrapper that pads it."
    )


def plain_key(key: object) -> Key:
    """A key that equals `key` and that a weights-only checkpoint can hold."""
    if isinstance(key, str):
        return str.__str__(key)
    if isinstance(key, int | np.integer):
        return int(key)
    raise ConfigError(f"The space's key {key!r} is neither text nor a whole number.")
