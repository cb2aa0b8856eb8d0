"""What Lightning has no public way to do."""

import signal
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.core.optimizer import _configure_optimizers, _MockOptimizer
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy, Strategy
from lightning.pytorch.trainer import call
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector
from lightning.pytorch.trainer.connectors.logger_connector import _LoggerConnector
from lightning.pytorch.utilities.types import LRSchedulerConfig
from torch.optim.lr_scheduler import ReduceLROnPlateau


def swap(undo: ExitStack, owner: object, name: str, value: object) -> None:
    """Set an attribute until `undo` closes."""
    undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def count_rounds(trainer: Trainer, more: int = 1) -> None:
    """Makes `global_step` count rounds; Lightning's own ModelCheckpoint never saves while it stays at 0."""
    trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress.total.completed += more


def set_epoch(trainer: Trainer, epoch: int) -> None:
    progress: Any = trainer.fit_loop.epoch_progress.current
    progress.ready = progress.started = progress.processed = progress.completed = epoch


def set_logging_step(trainer: Trainer, step: int) -> None:
    """The step at which Lightning's own callbacks log. It adds 1 after each batch."""
    trainer.fit_loop.epoch_loop._batches_that_stepped = step


class _RoutedLogs(_LoggerConnector):
    due: Callable[[], bool]
    publish: Callable[[Mapping[str, Any]], None]

    @property
    def should_update_logs(self) -> bool:
        return self.due()

    def log_metrics(self, metrics: Any, step: int | None = None) -> None:
        if metrics:
            self.publish(metrics)


def route_logs(
    undo: ExitStack, trainer: Trainer, due: Callable[[], bool], publish: Callable[[Mapping[str, Any]], None]
) -> None:
    """Decide when Lightning logs, and take what it would hand to the loggers."""
    connector = cast(_RoutedLogs, trainer._logger_connector)
    swap(undo, connector, "__class__", _RoutedLogs)
    connector.due, connector.publish = due, publish
    undo.callback(delattr, connector, "due")
    undo.callback(delattr, connector, "publish")


def validation_seconds(trainer: Trainer) -> float | None:
    """`val_check_interval`, if it is a time."""
    return cast(Any, trainer)._val_check_time_interval


def validate_on_demand(undo: ExitStack, trainer: Trainer) -> None:
    """Leave it to `run_validation`."""
    swap(undo, trainer.fit_loop.epoch_loop, "_should_check_val_fx", lambda _: False)
    swap(undo, trainer, "num_sanity_val_steps", 0)


def run_validation(trainer: Trainer) -> None:
    """As Lightning does in mid-epoch."""
    logs = trainer._logger_connector
    first, trainer.validating = logs._first_loop_iter, True
    trainer.fit_loop.epoch_loop.val_loop.run()
    trainer.training, logs._first_loop_iter = True, first


def act_on(monitor: EarlyStopping | ModelCheckpoint, validation: bool) -> None:
    """Or else on an epoch's end."""
    if isinstance(monitor, EarlyStopping):
        monitor._check_on_train_epoch_end = not validation
    else:
        monitor._save_on_train_epoch_end = not validation


def heed_intervals(undo: ExitStack, keeper: ModelCheckpoint) -> None:
    """Under manual optimisation it ignores `train_time_interval`, and warns of `every_n_train_steps`."""
    hook = keeper.on_train_batch_end

    def as_if_automatic(trainer: Trainer, module: LightningModule, *args: Any) -> None:
        steps = trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.total
        steps.completed, module.automatic_optimization = trainer.global_step, True
        try:
            hook(trainer, module, *args)
        finally:
            module.automatic_optimization = False

    if not keeper.every_n_epochs:
        vars(keeper)["on_train_batch_end"] = as_if_automatic
        undo.callback(delattr, keeper, "on_train_batch_end")


def call_hook(trainer: Trainer, name: str, *args: object) -> None:
    call._call_callback_hooks(trainer, name, *args)
    call._call_lightning_module_hook(trainer, name, *args)


def keep_scheduler_monitors(undo: ExitStack, trainer: Trainer) -> None:
    """Under manual optimisation Lightning would drop what a scheduler monitors."""

    def setup_optimizers(trainer: Trainer) -> None:
        given = call._call_lightning_module_hook(trainer, "configure_optimizers")
        optimizers, schedulers, monitor = _configure_optimizers(_MockOptimizer() if given is None else given)
        configs = []
        for entry in schedulers:
            entry = entry if isinstance(entry, dict) else {"scheduler": entry}
            usual: Any = {
                "monitor": monitor,
                "reduce_on_plateau": isinstance(entry["scheduler"], ReduceLROnPlateau),
            }
            configs.append(LRSchedulerConfig(**usual | entry))
        trainer.strategy.optimizers, trainer.strategy.lr_scheduler_configs = optimizers, configs

    swap(undo, trainer.strategy, "setup_optimizers", setup_optimizers)


def find_last_checkpoint(trainer: Trainer, path: Path) -> None:
    """Have `ckpt_path="last"` mean this file, if it exists. Lightning would ask only a ModelCheckpoint."""
    connector = trainer._checkpoint_connector
    connector._parse_ckpt_path = partial(_parse_checkpoint, connector, path)  # type: ignore[method-assign]


def _parse_checkpoint(connector: Any, last: Path, stage: Any, given: Any, **how: bool) -> Any:
    given = str(last) if given == "last" and last.exists() else given
    return _CheckpointConnector._parse_ckpt_path(connector, stage, given, **how)


def drop_signal_handlers(trainer: Trainer) -> None:
    connector = trainer._signal_connector
    # It would set every signal again, and so remove handlers that Python cannot see, such as faulthandler's.
    before = connector._original_handlers.items()
    connector._original_handlers = {number: was for number, was in before if signal.getsignal(number) != was}
    connector.teardown()
    connector.received_sigterm = False


def starts_programs(strategy: Strategy) -> bool:
    """Whether it is `ddp`, and not one of its forms that spawn or fork."""
    return isinstance(strategy, DDPStrategy) and strategy._start_method == "popen"


def move_to_cpu(trainer: Trainer) -> None:
    """For a trainer of one device, before it has moved a module there."""
    strategy = cast(SingleDeviceStrategy, trainer.strategy)
    strategy.accelerator, strategy._root_device = CPUAccelerator(), torch.device("cpu")
    if isinstance(precision := strategy.precision_plugin, MixedPrecision):
        precision.device = "cpu"


def has_trainer(module: LightningModule) -> bool:
    return module._trainer is not None


class QuickHooks(LightningModule):
    """Lightning notes the hook under way some twenty times a round, through `nn.Module`'s slow assignment."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_current_fx_name":
            self.__dict__[name] = value
        else:
            super().__setattr__(name, value)
