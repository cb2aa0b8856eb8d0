"""The global random generators of Python, numpy and torch.

The form is that of TorchRL's `GlobalRNGState`, whose import would add a tenth to every run's start.
"""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from lightning_rl.envs.seeding import seed_globals


def global_state() -> dict[str, Any]:
    """As tensors and plain data, which a checkpoint can hold."""
    kind, key, *rest = np.random.get_state()
    state: dict[str, Any] = {
        "python": random.getstate(),
        "numpy": (kind, torch.from_numpy(np.array(key, np.int64)), *rest),
        "torch_cpu": torch.get_rng_state(),
    }
    return state | ({"torch_cuda": torch.cuda.get_rng_state_all()} if torch.cuda.is_initialized() else {})


def restore_globals(state: dict[str, Any]) -> None:
    """The state may come from a machine with other accelerators."""
    random.setstate(state["python"])
    kind, key, position, has_gaussian, gaussian = state["numpy"]
    np.random.set_state((kind, np.asarray(key).astype(np.uint32), position, has_gaussian, gaussian))
    torch.set_rng_state(state["torch_cpu"])
    if "torch_cuda" in state and torch.cuda.is_available():
        torch.cuda.set_rng_state_all(state["torch_cuda"][: torch.cuda.device_count()])


@contextmanager
def own_randomness(seed: int) -> Iterator[None]:
    """Seed the global generators for a while, then put them back, so that training cannot tell."""
    state = global_state()
    seed_globals(seed)
    try:
        yield
    finally:
        restore_globals(state)
