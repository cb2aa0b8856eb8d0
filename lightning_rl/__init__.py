"""Reinforcement learning on Lightning, TorchRL and MLflow."""

import importlib
from typing import TYPE_CHECKING, Any

from lightning_rl.catalog import ALGORITHMS
from lightning_rl.version import __version__ as __version__

# Names are imported on first use, so that `--help` and the MLflow process never load torch.
_EXPORTS = {
    "algorithms": list(ALGORITHMS),
    "callbacks": [
        "Coverage",
        "DistanceLearning",
        "Exploration",
        "LocomotionLearning",
        "Adaptation",
        "Goals",
        "OnlineVAE",
        "Checkpoints",
        "Curriculum",
        "Evaluation",
        "MLflowTracking",
        "ParameterSchedule",
        "Progress",
        "ReplayRatio",
        "Report",
        "RunRecord",
        "SolvedAt",
        "TaskSequence",
        "Threads",
        "TrainingMetrics",
        "WarmStart",
    ],
    "core.algorithm": ["Algorithm"],
    "core.extension": ["Extension"],
    "data.datamodule": ["EnvDataModule"],
    "data.evaluation": ["evaluate_policy"],
    "data.datasets.recording": ["record"],
    "data.offline": ["OfflineDataModule"],
    "data.runners": ["Runners"],
    "envs.tasks": ["Task"],
    "loading": ["load_policy"],
    "navigation": ["load_navigator"],
    "networks.policy": ["Policy"],
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_HOMES)

if TYPE_CHECKING:
    from lightning_rl.algorithms import *  # noqa: F403
    from lightning_rl.callbacks import *  # noqa: F403
    from lightning_rl.core.algorithm import Algorithm as Algorithm
    from lightning_rl.core.extension import Extension as Extension
    from lightning_rl.data.datamodule import EnvDataModule as EnvDataModule
    from lightning_rl.data.datasets.recording import record as record
    from lightning_rl.data.evaluation import evaluate_policy as evaluate_policy
    from lightning_rl.data.offline import OfflineDataModule as OfflineDataModule
    from lightning_rl.data.runners import Runners as Runners
    from lightning_rl.envs.tasks import Task as Task
    from lightning_rl.loading import load_policy as load_policy
    from lightning_rl.navigation import load_navigator as load_navigator
    from lightning_rl.networks.policy import Policy as Policy


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
