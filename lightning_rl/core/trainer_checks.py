"""Trainer settings that have no meaning in this loop, and what to use instead."""

from typing import Any, cast

from lightning.pytorch import Trainer
from lightning.pytorch.strategies import SingleDeviceStrategy

from lightning_rl.backend.lightning_internals import starts_programs
from lightning_rl.errors import ConfigError

_BUDGET = "Set the budget with --steps."
_EVALUATION = "Evaluation is set by --eval.every and --eval.episodes."

#: The CLI refuses all of these. `check_trainer` refuses those that would silently change a run from Python.
REFUSED_OPTIONS = {
    **dict.fromkeys(["max_steps", "min_steps", "max_epochs", "min_epochs", "limit_train_batches"], _BUDGET),
    **dict.fromkeys(["fast_dev_run", "overfit_batches", "reload_dataloaders_every_n_epochs"], _BUDGET),
    **dict.fromkeys(["limit_val_batches", "limit_test_batches", "limit_predict_batches"], _EVALUATION),
    **dict.fromkeys(["val_check_interval", "check_val_every_n_epoch", "num_sanity_val_steps"], _EVALUATION),
    **dict.fromkeys(["gradient_clip_val", "gradient_clip_algorithm"], "Use --model.max_grad_norm."),
    "sync_batchnorm": "An encoder's statistics are averaged over ranks after each round.",
    "use_distributed_sampler": "Each rank has environments of its own.",
    "inference_mode": _EVALUATION,
    "accumulate_grad_batches": "Use a larger --model.batch_size.",
    "log_every_n_steps": "Use --log.every.",
    "default_root_dir": "Use --run_dir.",
    "enable_checkpointing": "Use --checkpoint.every.",
    "barebones": "Use --eval.every 0 and --trainer.enable_progress_bar false.",
    "model_registry": "MLflow keeps each run's policy; see --mlflow.tracking_uri.",
}


def refuse(option: str) -> ConfigError:
    return ConfigError(f"--trainer.{option} does not apply here. {REFUSED_OPTIONS[option]}")


def check_trainer(trainer: Trainer) -> None:
    """It can be called before `fit`, which would first launch a process per device."""
    if trainer.max_steps != -1 and not cast(Any, trainer).fast_dev_run:
        raise refuse("max_steps")
    if trainer.min_steps or trainer.min_epochs:
        raise refuse("min_steps" if trainer.min_steps else "min_epochs")
    if not (isinstance(trainer.strategy, SingleDeviceStrategy) or starts_programs(trainer.strategy)):
        raise ConfigError("--trainer.strategy must be auto or ddp.")
    if trainer.strategy.root_device.type not in ("cpu", "cuda"):
        raise ConfigError("--trainer.accelerator must be cpu or a CUDA GPU: the statistics need float64.")
    if trainer.precision not in ("32-true", "bf16-mixed"):
        raise ConfigError(f"--trainer.precision must be 32 or bf16-mixed, but is {trainer.precision}.")
