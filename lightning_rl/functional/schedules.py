"""Values that change over a run."""

import math
from typing import Literal

Schedule = Literal["constant", "linear", "cosine"]


def anneal(schedule: Schedule, progress: float, start: float, end: float = 0.0) -> float:
    """The value at `progress` in [0, 1] on the way from `start` to `end`."""
    progress = min(progress, 1.0)
    moved = {"constant": 0.0, "linear": progress, "cosine": (1 - math.cos(math.pi * progress)) / 2}[schedule]
    return start + moved * (end - start)
