"""The global random generators of Python, numpy and torch."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torchrl.checkpoint import GlobalRNGState


def seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


@contextmanager
def own_randomness(seed: int) -> Iterator[None]:
    """Seed the global generators for a while, then put them back, so that training cannot tell."""
    state = GlobalRNGState().state_dict()
    seed_globals(seed)
    try:
        yield
    finally:
        GlobalRNGState().load_state_dict(state)
