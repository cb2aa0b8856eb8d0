"""Keeping the C allocator from handing an update's memory back to the system."""

import numpy as np

#: Just under the 32 MiB up to which glibc adapts.
BLOCK_BYTES = 30 * 2**20


def keep_freed_memory() -> None:
    """glibc keeps twice the largest block that was freed so far (see mallopt(3)), so free a large one.

    Else each update may fault its temporaries in again, which slows an eager SAC by a tenth.
    """
    np.empty(BLOCK_BYTES, np.uint8)
