"""Independent seeds from one."""

import numpy as np


def derive_seed(*keys: int) -> int:
    """A seed that every simulator accepts, with room to add a copy's index."""
    return int(np.random.SeedSequence(keys).generate_state(1)[0]) >> 2
