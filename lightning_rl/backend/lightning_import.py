"""Importing Lightning without the part of SciPy that only torchmetrics' audio metrics use."""

import importlib
import sys
from types import ModuleType
from typing import Any

SIGNAL = "scipy.signal"


class _Deferred(ModuleType):
    """torchmetrics imports `scipy.signal` to ask for `hamming`, which is a fifth of a run's start."""

    hamming = None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name != "__path__":  # Tools that look at every module ask for these.
            raise AttributeError(name)
        if sys.modules.get(SIGNAL) is self:
            del sys.modules[SIGNAL]
        return getattr(importlib.import_module(SIGNAL), name)


def import_lightning() -> None:
    """For our own programs. Whoever imports `scipy.signal` afterwards gets the real one."""
    deferred = sys.modules.setdefault(SIGNAL, _Deferred(SIGNAL))
    try:
        importlib.import_module("lightning")
    finally:
        if isinstance(deferred, _Deferred) and sys.modules.get(SIGNAL) is deferred:
            del sys.modules[SIGNAL]
