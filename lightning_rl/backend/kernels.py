"""torch's operations on lists of tensors, which have only private names."""

from typing import Any

import torch
from torch import Tensor

norms = torch._foreach_norm
lerp_each = torch._foreach_lerp_
fused_adam = torch._fused_adam_


def note_step(optimizer: Any) -> None:
    """For a step that `step` did not take. Else torch's schedulers warn that they were stepped first."""
    optimizer._opt_called = True


def add_each(totals: list[Tensor], values: list[Tensor]) -> None:
    torch._foreach_add_(totals, values)
