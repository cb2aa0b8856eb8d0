"""A simulator's `state_dict` as a checkpoint can hold it, and back in the types and places that it had."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from lightning_rl.envs.reading import EnvironmentFault


def pack_state(value: Any) -> Any:
    """Each value becomes its kind and its content."""
    match value:
        case Tensor():  # A generator's state must stay on the CPU, wherever the simulator is.
            return "cpu" if value.device.type == "cpu" else "device", value.detach().to("cpu", copy=True)
        case np.ndarray() | np.generic():
            return "array" if isinstance(value, np.ndarray) else "scalar", torch.from_numpy(np.array(value))
        case TensorDictBase():
            return "tensordict", (pack_state(dict(value.items())), list(value.batch_size))
        case Mapping():
            return "dict", [(pack_state(key), pack_state(part)) for key, part in value.items()]
        case list() | tuple():
            return "list" if isinstance(value, list) else "tuple", list(map(pack_state, value))
        case _ if value is None or type(value) in (bool, int, float, str, bytes):
            return "plain", value
    raise EnvironmentFault(
        f"its state_dict holds a {type(value).__name__}, and may hold only tensors, arrays and plain data"
    )


def unpack_state(packed: Any, device: torch.device | str) -> Any:
    """Tensors are copied, since a checkpoint's are mapped from its file."""
    kind, content = packed
    match kind:
        case "cpu" | "device":
            return content.to("cpu" if kind == "cpu" else device, copy=True)
        case "array" | "scalar":
            return content.numpy().copy()[... if kind == "array" else ()]
        case "tensordict":
            return TensorDict(unpack_state(content[0], device), content[1])
        case "dict":
            return {unpack_state(key, device): unpack_state(part, device) for key, part in content}
        case "list" | "tuple":
            return (list if kind == "list" else tuple)(unpack_state(part, device) for part in content)
    return content
