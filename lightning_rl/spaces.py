"""Gymnasium spaces as flat lists of named arrays, the form that every other part works with."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from gymnasium import spaces

from lightning_rl.errors import ConfigError

MASK = "action_mask"
MAX_CHANNELS = 16
MIN_IMAGE_SIDE = 5
# Authors write the largest float when they mean "no bound".
UNBOUNDED = 1e10

Key = str | int


@dataclass(frozen=True)
class Leaf:
    """One array of a nested space. Box leaves are `box` or `image`; the integer spaces are `discrete`."""

    name: str
    path: tuple[Key, ...]
    kind: Literal["box", "image", "discrete"]
    low: np.ndarray
    high: np.ndarray
    binary: bool = False

    @property
    def signature(self) -> tuple[Any, ...]:
        """What a policy depends on. A Box's bounds may differ between an environment's variants."""
        return self.path, self.shape, self.kind, self.kind == "discrete" and (self.low.tolist(), self.counts)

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

    @property
    def channel_axis(self) -> int | None:
        """Where an image keeps its channels; None for a plain height × width."""
        if len(self.shape) == 2:
            return None
        return 0 if self.shape[0] < self.shape[2] else 2


class Layout:
    """The leaves of a space, in a fixed order. Text has no numeric form and is listed in `skipped`."""

    def __init__(self, space: spaces.Space) -> None:
        self.space = space
        self.leaves: list[Leaf] = []
        self.skipped: list[str] = []
        for path, part in _walk(space, ()):
            if _is_text(part):
                self.skipped.append(label(path))
            else:
                self.leaves.append(_leaf(self._new_name(path), path, part))
        if not self.leaves:
            raise ConfigError(f"The space {space} holds no numbers. Add a wrapper that encodes it.")

    def _new_name(self, path: tuple[Key, ...]) -> str:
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


@dataclass(frozen=True)
class Spaces:
    """What an agent must know of an environment.
    A flat action is `continuous` numbers, in units where finite bounds are ±1, then an index for each of
    `choices`, which lists their numbers of options. `masked` says that not all options are always valid.
    """

    observation: Layout
    action: Layout
    masked: bool = False

    def __post_init__(self) -> None:
        if self.action.skipped:
            raise ConfigError(f"Text actions are not supported: {self.action.space}.")
        if self.masked and not self.choices:
            raise ConfigError(
                "The environment gives an action mask, but has no discrete actions. "
                "Pass --data.action_masks false."
            )

    @cached_property
    def inputs(self) -> list[Leaf]:
        """The observation's leaves that networks read."""
        return [leaf for leaf in self.observation.leaves if not (self.masked and leaf.name == MASK)]

    @cached_property
    def fields(self) -> dict[str, tuple[tuple[int, ...], np.dtype]]:
        """The shape and type of each array of a stored observation: the inputs, then any mask."""
        fields = {leaf.name: (leaf.shape, leaf.stored_dtype) for leaf in self.inputs}
        if self.masked:
            fields[MASK] = ((sum(self.choices),), np.dtype(bool))
        return fields

    @cached_property
    def frame_bytes(self) -> int:
        """The size of a stored observation."""
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.fields.values())

    @cached_property
    def continuous(self) -> int:
        """How many numbers an action has. They come first in a flat action."""
        return sum(leaf.size for leaf in self.action.leaves if leaf.kind != "discrete")

    @cached_property
    def choices(self) -> list[int]:
        """The number of options of each discrete choice. Their indices end a flat action."""
        return [count for leaf in self.action.leaves if leaf.kind == "discrete" for count in leaf.counts]

    @property
    def action_size(self) -> int:
        return self.continuous + len(self.choices)

    @property
    def has_images(self) -> bool:
        return any(leaf.kind == "image" for leaf in self.inputs)

    def summary(self) -> str:
        return f"{self.observation.space} and {self.action.space}{' under a mask' * self.masked}"

    def remarks(self) -> Iterator[str]:
        """What a user may not expect of how these observations are read."""
        if self.observation.skipped:
            yield f"The agent does not see text, so it ignores {', '.join(self.observation.skipped)}."
        for leaf in self.inputs:
            if leaf.kind == "box" and leaf.dtype == np.uint8 and len(leaf.shape) == 4:
                yield (
                    f"{label(leaf.path)} has four axes, so it is read as a vector and not as an image. "
                    "To stack frames, use --model.frame_stack instead of a wrapper."
                )

    def describe(self) -> dict[str, Any]:
        """Plain data from which `from_description` rebuilds these spaces without unpickling."""
        return {
            "observation": _describe(self.observation.space),
            "action": _describe(self.action.space),
            "masked": self.masked,
        }

    @classmethod
    def from_description(cls, data: dict[str, Any]) -> "Spaces":
        return cls(Layout(_restore(data["observation"])), Layout(_restore(data["action"])), data["masked"])


def label(path: tuple[Key, ...], root: str = "observation") -> str:
    """How a user would index a leaf, for messages."""
    return root + "".join(f"[{key!r}]" for key in path)


def _walk(space: spaces.Space, path: tuple[Key, ...]) -> Iterator[tuple[tuple[Key, ...], spaces.Space]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        children = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        for key, child in children:
            yield from _walk(child, (*path, _plain_key(key)))
    else:
        yield path, space


def _rebuild(space: spaces.Space, parts: Iterator[Any]) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _rebuild(child, parts) for key, child in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_rebuild(child, parts) for child in space.spaces)
    return next(parts)


def _is_text(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Text) or (space.dtype is not None and space.dtype.kind == "U")


def _is_image(box: spaces.Box) -> bool:
    sides = list(box.shape)
    if len(sides) == 3:
        if sides.pop(0 if sides[0] < sides[2] else 2) > MAX_CHANNELS:
            return False
    elif len(sides) != 2 or box.dtype != np.uint8:
        return False
    if min(sides) < MIN_IMAGE_SIDE:
        return False
    return bool((box.low == 0).all() and ((box.high == 1).all() or (box.high == 255).all()))


def _leaf(name: str, path: tuple[Key, ...], space: spaces.Space) -> Leaf:
    if isinstance(space, spaces.Box):
        kind: Literal["box", "image"] = "image" if _is_image(space) else "box"
        return Leaf(name, path, kind, np.asarray(space.low), np.asarray(space.high))
    if isinstance(space, spaces.MultiBinary):
        zeros = np.zeros(space.shape, space.dtype)
        return Leaf(name, path, "discrete", zeros, zeros + 1, binary=True)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
        low = np.asarray(space.start, space.dtype)
        return Leaf(name, path, "discrete", low, np.asarray(low + (counts - 1), space.dtype))
    raise ConfigError(
        f"{label(path, 'space')} is a {type(space).__name__}, which has no fixed size. Use Box, Discrete, "
        "MultiDiscrete, MultiBinary, Tuple or Dict, or add a wrapper that pads it."
    )


def _compact(array: np.ndarray) -> Any:
    return array.flat[0].item() if array.size and (array == array.flat[0]).all() else array.tolist()


def _plain_key(key: Any) -> Key:
    """A key that equals `key` and that a weights-only checkpoint can hold."""
    if isinstance(key, str):
        return str.__str__(key)
    if isinstance(key, int | np.integer):
        return int(key)
    raise ConfigError(f"The space's key {key!r} is neither text nor a whole number.")


def _describe(space: spaces.Space) -> dict[str, Any]:
    if isinstance(space, spaces.Dict):
        keys = list(map(_plain_key, space.spaces))
        return {"type": "Dict", "keys": keys, "parts": [_describe(part) for part in space.spaces.values()]}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "parts": [_describe(part) for part in space.spaces]}
    if _is_text(space):
        return {"type": "Text"}
    leaf = _leaf("", (), space)
    kinds = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
    return {
        "type": next(kind.__name__ for kind in kinds if isinstance(space, kind)),
        "shape": [int(side) for side in leaf.shape],
        "dtype": leaf.dtype.name,
        "low": _compact(leaf.low),
        "high": _compact(leaf.high),
    }


def _restore(data: dict[str, Any]) -> spaces.Space:
    kind = data["type"]
    if kind == "Dict":
        return spaces.Dict(list(zip(data["keys"], map(_restore, data["parts"]), strict=True)))
    if kind == "Tuple":
        return spaces.Tuple(map(_restore, data["parts"]))
    if kind == "Text":
        return spaces.Text(1)
    if kind == "MultiBinary":
        return spaces.MultiBinary(data["shape"])
    dtype = data["dtype"]
    low, high = (np.full(data["shape"], data[end], dtype) for end in ("low", "high"))
    if kind == "Box":
        return spaces.Box(low, high, dtype=dtype)
    if kind == "Discrete":
        return spaces.Discrete(int(high) - int(low) + 1, start=int(low), dtype=dtype)
    return spaces.MultiDiscrete(high - low + 1, start=low, dtype=dtype)
