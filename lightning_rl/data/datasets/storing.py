"""Any space in a form that Minari can store, and the note from which it is put together again."""

import functools
import operator
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

import gymnasium as gym

from lightning_rl.spaces import MASK, Key, Path, Spaces
from lightning_rl.spaces.description import describe_space, restore_space
from lightning_rl.spaces.layout import children, is_text

#: The entry of a data set's metadata that describes the environment's own spaces. Minari's lose the order and
#: type of keys, and the type of a Discrete.
NOTE = "lightning_rl_spaces"


def note_on(spaces: Spaces) -> dict[str, Any]:
    return {
        "observation": describe_space(spaces.observation.space),
        "action": describe_space(spaces.action.space),
        "mask_is_input": any(leaf.path[:1] == (MASK,) for leaf in spaces.inputs),
    }


def noted_spaces(note: dict[str, Any]) -> tuple[gym.Space, gym.Space]:
    return restore_space(note["observation"]), restore_space(note["action"])


def _stored_key(key: Key) -> str:
    """HDF5 takes only text, and gives some of it a meaning. That is escaped, as is what looks escaped."""
    fine = isinstance(key, str) and key not in ("", ".") and key.isprintable() and "/" not in key
    return str(key) if fine and not str(key).startswith("%") else f"%{quote(repr(key), safe='')}"


def _stored_parts(space: gym.Space) -> dict[Key, Key] | None:
    """The stored key of each part. Text is left out, as no rollout holds it, and so is an empty part."""
    if (inner := children(space)) is None:
        return None
    kept = [key for key, child in inner.items() if not is_text(child) and _stored_parts(child) != {}]
    return {
        key: _stored_key(key) if isinstance(space, gym.spaces.Dict) else at for at, key in enumerate(kept)
    }


def stored_value(space: gym.Space, leaves: Mapping[Path, Any], path: Path = ()) -> Any:
    """Leaves, by their paths, in the structure of `stored_space`."""
    if (parts := _stored_parts(space)) is None:
        return leaves[path]
    inner = children(space) or {}
    built = {stored: stored_value(inner[key], leaves, (*path, key)) for key, stored in parts.items()}
    return built if isinstance(space, gym.spaces.Dict) else tuple(built.values())


def stored_space(space: gym.Space) -> gym.Space:
    if (parts := _stored_parts(space)) is None:
        return restore_space(describe_space(space))  # With plain numbers, which Minari's JSON needs.
    inner = children(space) or {}
    built: list[Any] = [(stored, stored_space(inner[key])) for key, stored in parts.items()]
    if isinstance(space, gym.spaces.Dict):
        return gym.spaces.Dict(built)
    return gym.spaces.Tuple(part for _, part in built)


def stored_path(space: gym.Space, path: Path) -> Path:
    """Where a leaf of `space` is in `stored_space`."""
    if not path:
        return ()
    parts, inner = _stored_parts(space) or {}, children(space) or {}
    return (parts[path[0]], *stored_path(inner[path[0]], path[1:]))


def pick(value: Any, path: Path) -> Any:
    return functools.reduce(operator.getitem, path, value)
