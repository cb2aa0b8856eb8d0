"""One algorithm a file. Each is imported on first use."""

import importlib
from typing import Any

from lightning_rl.catalog import ALGORITHMS

__all__ = list(ALGORITHMS)


def __getattr__(name: str) -> Any:
    if name not in ALGORITHMS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{ALGORITHMS[name]}"), name)
