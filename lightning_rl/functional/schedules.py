"""Values that change over a run."""

import math
from typing import Literal

import torch
from torch import Tensor

Schedule = Literal["constant", "linear", "cosine"]
MIN_RATE, MAX_RATE = 1e-5, 1e-2


def anneal(schedule: Schedule, progress: float, start: float, end: float = 0.0) -> float:
    """The value at `progress` in [0, 1] on the way from `start` to `end`."""
    progress = min(progress, 1.0)
    moved = {"constant": 0.0, "linear": progress, "cosine": (1 - math.cos(math.pi * progress)) / 2}[schedule]
    return start + moved * (end - start)


def adapt_rate(rate: Tensor, kl: Tensor, target: float) -> Tensor:
    """A learning rate, divided by 1.5 above twice the target KL and multiplied by it below half of that.

    A KL of 0 says nothing of the rate, and leaves it.
    """
    lower, higher = (rate / 1.5).clamp(min=MIN_RATE), (rate * 1.5).clamp(max=MAX_RATE)
    return torch.where(kl > 2 * target, lower, torch.where((kl > 0) & (kl < target / 2), higher, rate))
