"""Reinforcement learning on Lightning, TorchRL and MLflow.

The public names are those in `__init__.pyi`, and in `lightning_rl.kit`. Every other module may change.
"""

import lazy_loader

from lightning_rl.config import aliases as _aliases
from lightning_rl.envs import registration as _registration
from lightning_rl.version import __version__ as __version__

_aliases.install()
_registration.install()
# Names are imported on first use, so that `--help` and the MLflow process never load torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
