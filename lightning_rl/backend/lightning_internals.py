"""What Lightning has no public way to do."""

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy, Strategy


def count_round(trainer: Trainer) -> None:
    """Makes `global_step` count rounds; Lightning's own ModelCheckpoint never saves while it stays at 0."""
    trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress.increment_completed()


def drop_signal_handlers(trainer: Trainer) -> None:
    trainer._signal_connector.teardown()
    trainer._signal_connector.received_sigterm = False


def starts_programs(strategy: Strategy) -> bool:
    """Whether it is `ddp`, and not one of its forms that spawn or fork."""
    return isinstance(strategy, DDPStrategy) and strategy._start_method == "popen"


def has_trainer(module: LightningModule) -> bool:
    return module._trainer is not None
