"""Callbacks schedule and observe. The run folder is the trainer's `default_root_dir`."""

from lightning_rl.callbacks.adaptation import Adaptation
from lightning_rl.callbacks.checkpoints import Checkpoints
from lightning_rl.callbacks.continual import TaskSequence
from lightning_rl.callbacks.coverage import Coverage
from lightning_rl.callbacks.curriculum import Curriculum
from lightning_rl.callbacks.evaluation import Evaluation
from lightning_rl.callbacks.exploration import DistanceLearning, Exploration, LocomotionLearning
from lightning_rl.callbacks.goals import Goals
from lightning_rl.callbacks.metrics import TrainingMetrics
from lightning_rl.callbacks.online_vae import OnlineVAE
from lightning_rl.callbacks.progress import Progress
from lightning_rl.callbacks.record import RunRecord
from lightning_rl.callbacks.report import Report
from lightning_rl.callbacks.schedule import ParameterSchedule
from lightning_rl.callbacks.solved import SolvedAt
from lightning_rl.callbacks.threads import Threads
from lightning_rl.callbacks.tracking import MLflowTracking
from lightning_rl.callbacks.warm_start import WarmStart
from lightning_rl.core.ratio import ReplayRatio

__all__ = [
    "Adaptation",
    "Checkpoints",
    "Coverage",
    "Curriculum",
    "DistanceLearning",
    "Evaluation",
    "Exploration",
    "Goals",
    "LocomotionLearning",
    "MLflowTracking",
    "OnlineVAE",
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
]
