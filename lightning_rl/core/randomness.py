"""The global random generators of Python, numpy and torch."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torchrl.checkpoint import GlobalRNGState

from lightning_rl.envs.seeding import seed_globals


def restore_globals(state: dict[str, Any]) -> None:
    """Load a `GlobalRNGState`, which may come from a machine with other accelerators."""
    usable = {key: state[key] for key in ("python", "numpy", "torch_cpu")}
    if "torch_cuda" in state and torch.cuda.is_available():
        usable["torch_cuda"] = state["torch_cuda"][: torch.cuda.device_count()]
    GlobalRNGState().load_state_dict(usable)


@contextmanager
def own_randomness(seed: int) -> Iterator[None]:
    """Seed the global generators for a while, then put them back, so that training cannot tell."""
    state = GlobalRNGState().state_dict()
    seed_globals(seed)
    try:
        yield
    finally:
        GlobalRNGState().load_state_dict(state)
