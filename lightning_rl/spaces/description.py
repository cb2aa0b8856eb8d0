"""A space as plain data, from which it is rebuilt without unpickling."""

from typing import Any

import numpy as np
from gymnasium import spaces

from lightning_rl.spaces.layout import is_text, leaf_of, plain_key


def _compact(array: np.ndarray) -> Any:
    return array.flat[0].item() if array.size and (array == array.flat[0]).all() else array.tolist()


def describe_space(space: spaces.Space) -> dict[str, Any]:
    if isinstance(space, spaces.Dict):
        keys, parts = map(plain_key, space.spaces), map(describe_space, space.spaces.values())
        return {"type": "Dict", "keys": list(keys), "parts": list(parts)}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "parts": [describe_space(part) for part in space.spaces]}
    if is_text(space):
        return {"type": "Text"}
    leaf = leaf_of("", (), space)
    kinds = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
    return {
        "type": next(kind.__name__ for kind in kinds if isinstance(space, kind)),
        "shape": [int(side) for side in leaf.shape],
        "dtype": leaf.dtype.name,
        "low": _compact(leaf.low),
        "high": _compact(leaf.high),
    }


def restore_space(data: dict[str, Any]) -> spaces.Space:
    kind = data["type"]
    if kind == "Dict":
        return spaces.Dict(list(zip(data["keys"], map(restore_space, data["parts"]), strict=True)))
    if kind == "Tuple":
        return spaces.Tuple(map(restore_space, data["parts"]))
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
