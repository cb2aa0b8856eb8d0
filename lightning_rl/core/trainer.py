"""A stock Trainer in this loop: the settings that have no meaning, and the callbacks that it lacks."""

import pkgutil
from typing import Any, cast

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import (
    Checkpoint,
    EarlyStopping,
    ModelCheckpoint,
    StochasticWeightAveraging,
    Timer,
    WeightAveraging,
)
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.utilities.model_helpers import is_overridden

from lightning_rl.backend.lightning_internals import move_to_cpu, starts_programs, validation_seconds
from lightning_rl.config.registry import CALLBACKS, ESSENTIAL_CALLBACKS
from lightning_rl.config.schema import MAX_PROCESSES, between, check_option
from lightning_rl.core.callback import RunCallback
from lightning_rl.errors import ConfigError, notice_once

_BUDGET = "Set the budget with --steps."
_EVALUATION = "Evaluation is set by --eval.every and --eval.episodes."

#: The CLI refuses all of these. From Python, `check_trainer` does where Lightning's meaning cannot hold.
REFUSED_OPTIONS = {
    **dict.fromkeys(["max_steps", "min_steps", "max_epochs", "min_epochs", "limit_train_batches"], _BUDGET),
    **dict.fromkeys(["limit_val_batches", "limit_test_batches", "limit_predict_batches"], _EVALUATION),
    **dict.fromkeys(["check_val_every_n_epoch", "inference_mode"], _EVALUATION),
    **dict.fromkeys(["overfit_batches", "reload_dataloaders_every_n_epochs"], "Every round has new data."),
    "num_sanity_val_steps": "The evaluation at step 0 is the sanity check.",
    "sync_batchnorm": "An encoder's statistics are averaged over ranks after each round.",
    "use_distributed_sampler": "Each rank has environments of its own.",
    "accumulate_grad_batches": "Use a larger --model.batch_size.",
    "barebones": "Use --eval.every 0 and --trainer.enable_progress_bar false.",
    "model_registry": "MLflow keeps each run's policy; see --mlflow.tracking_uri.",
}
#: The metrics that only an evaluation logs begin or end with one of these.
EVALUATED, EVALUATED_TASK = ("eval/", "holdout/"), ("/eval_return", "/eval_success_rate")
VALIDATION_HOOKS = ("validation_step", *(name for name in vars(Callback) if name.startswith("on_validation")))

Monitor = EarlyStopping | ModelCheckpoint


def refuse(option: str) -> ConfigError:
    return ConfigError(f"--trainer.{option} does not apply here. {REFUSED_OPTIONS[option]}")


def trial_rounds(trainer: Trainer) -> int:
    return int(cast(Any, trainer).fast_dev_run)


def leave_mps(trainer: Trainer) -> None:
    """A stock Trainer takes Apple's GPU unasked, and does not remember whether it was asked."""
    if isinstance(trainer.strategy, SingleDeviceStrategy) and trainer.strategy.root_device.type == "mps":
        move_to_cpu(trainer)
        notice_once(
            "Apple's GPU (MPS) has no float64, which the statistics need, so this Trainer now uses the CPU. "
            'Give it accelerator="cpu" to say so yourself.'
        )


def check_trainer(trainer: Trainer) -> None:
    """It can be called before `fit`, which would first launch a process per device."""
    misleading = {
        "max_steps": trainer.max_steps != -1 and not trial_rounds(trainer),
        "min_steps": trainer.min_steps,
        "min_epochs": trainer.min_epochs,
        "overfit_batches": cast(Any, trainer).overfit_batches,
        "accumulate_grad_batches": trainer.accumulate_grad_batches != 1,
    }
    if option := next(filter(misleading.get, misleading), None):
        raise refuse(option)
    for callback in callbacks_of(trainer):
        if isinstance(callback, StochasticWeightAveraging | WeightAveraging):
            raise ConfigError(
                f"{type(callback).__name__} does not apply here: it copies the networks too early."
            )
    check_option("trainer.devices", between(1, MAX_PROCESSES), trainer.num_devices)
    if trainer.num_sanity_val_steps not in (0, 2):  # Off, or Lightning's default.
        notice_once(str(refuse("num_sanity_val_steps")))
    if not (isinstance(trainer.strategy, SingleDeviceStrategy) or starts_programs(trainer.strategy)):
        raise ConfigError("--trainer.strategy must be auto or ddp.")
    if trainer.strategy.root_device.type not in ("cpu", "cuda"):
        raise ConfigError("--trainer.accelerator must be cpu or a CUDA GPU: the statistics need float64.")
    if trainer.precision not in ("32-true", "bf16-mixed"):
        raise ConfigError(f"--trainer.precision must be 32 or bf16-mixed, but is {trainer.precision}.")


def check_ranks(trainer: Trainer) -> None:
    """Once they are launched. Under a cluster's manager Lightning starts none, whatever it was asked."""
    if trainer.world_size != (wanted := trainer.num_devices * trainer.num_nodes):
        raise ConfigError(
            f"--trainer.devices and num_nodes ask for {wanted} ranks, but the job has {trainer.world_size} "
            f"task(s). Start it with {trainer.num_devices} a node, as by --ntasks-per-node."
        )


def callbacks_of(trainer: Trainer) -> list[Callback]:
    return cast(Any, trainer).callbacks


def out_of_time(trainer: Trainer) -> bool:
    """Whether `max_time` has passed, which Lightning asks only between batches."""
    return any((x.time_remaining() or 0) < 0 for x in callbacks_of(trainer) if isinstance(x, Timer))


def monitors_of(trainer: Trainer) -> list[Monitor]:
    return [part for part in callbacks_of(trainer) if isinstance(part, Monitor) and part.monitor]


def is_evaluated(metric: str) -> bool:
    return metric.startswith(EVALUATED) or metric.endswith(EVALUATED_TASK)


def overridden(trainer: Trainer, hooks: tuple[str, ...]) -> list[str]:
    """Those hooks that the user's own module or callbacks define."""
    parts = [(trainer.lightning_module, LightningModule), *((x, Callback) for x in callbacks_of(trainer))]

    def is_users(part: object, parent: type, hook: str) -> bool:
        changed = hasattr(parent, hook) and is_overridden(hook, part, parent)
        home = getattr(getattr(part, hook), "__module__", "") if changed else "lightning."
        return not home.startswith(("lightning.", "lightning_rl."))

    return [hook for hook in hooks if any(is_users(*part, hook) for part in parts)]


def validation_interval(trainer: Trainer, budget: int, epochs: int) -> tuple[int | None, float | None] | None:
    """The steps or seconds between evaluations, if the trainer was given any."""
    if (seconds := validation_seconds(trainer)) is not None:
        return None, seconds
    if isinstance(interval := trainer.val_check_interval, int):
        return interval, None
    if interval != 1:
        return max(round(cast(float, interval) * budget), 1), None
    count = trainer.check_val_every_n_epoch or 1
    return (count * -(-budget // epochs), None) if count > 1 else None


def _wants_evaluation(trainer: Trainer) -> bool:
    """It makes more environments, which a robot may not allow, so it waits to be asked for."""
    if trainer.state.fn != "fit":
        return True
    asked = any(is_evaluated(str(part.monitor)) for part in monitors_of(trainer))
    return bool(trainer.limit_val_batches) and (asked or validation_interval(trainer, 1, 1) is not None)


def equip(trainer: Trainer) -> None:
    """Add the callbacks that are missing. Not in `configure_callbacks`, which is the user's to override."""
    paths = [CALLBACKS["eval"].callback] * _wants_evaluation(trainer) + list(ESSENTIAL_CALLBACKS)
    kinds = list(map(pkgutil.resolve_name, paths))
    present = [x for x in callbacks_of(trainer) if not (isinstance(x, RunCallback) and x.for_one_call)]
    for kind in kinds:
        if not any(isinstance(x, kind) for x in present):
            present.append(added := kind())
            added.for_one_call = trainer.state.fn != "fit"  # Or a later `fit` would evaluate unasked.

    def place(callback: Callback) -> int:
        """Validation follows all that a round does, and our checkpoint follows Lightning's."""
        if isinstance(callback, Checkpoint):
            return 2 + isinstance(callback, RunCallback)
        return isinstance(callback, kinds[-1])

    cast(Any, trainer).callbacks = sorted(present, key=place)
