"""Stepping the schedulers that `configure_optimizers` returns, which Lightning leaves to a manual loop."""

from collections.abc import Callable, Iterator
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities.types import LRSchedulerConfig

from lightning_rl.errors import ConfigError, notice_once, suggest


def _count(config: LRSchedulerConfig) -> Any:
    return getattr(config.scheduler, "last_epoch", None)


class Schedulers:
    """Make it before a checkpoint restores them. One that the user's own code steps is left alone."""

    def __init__(self, trainer: Trainer, saved: list[list[Any]]) -> None:
        self._trainer, self._configs = trainer, trainer.lr_scheduler_configs
        #: For each: how often its turn has come, and its own count as we left it.
        self.state = saved if len(saved) == len(self._configs) else [[0, _count(x)] for x in self._configs]
        self.monitored = [x.monitor for x in self._configs if x.reduce_on_plateau and x.monitor]
        for config in self._configs:
            if config.interval not in ("step", "epoch"):
                raise ConfigError(f"A scheduler's interval must be step or epoch, but is {config.interval}.")

    def step(self, interval: str) -> None:
        for config, state in self._due(lambda x: not x.reduce_on_plateau and x.interval == interval):
            self._step(config, state, None)

    def step_on_plateau(self, under_way: bool) -> None:
        """Until the run is `under_way`, a metric may be missing."""
        metrics = self._trainer.callback_metrics
        for config, state in self._due(lambda x: x.reduce_on_plateau):
            if config.monitor is None:
                notice_once(f"{type(config.scheduler).__name__} has no `monitor`, so it is not stepped.")
            elif config.monitor in metrics:
                self._step(config, state, metrics[config.monitor])
            elif config.strict and under_way:
                hint = suggest(config.monitor, metrics)
                raise ConfigError(f"A scheduler monitors {config.monitor}, which has not been logged.{hint}")

    def _due(
        self, chosen: Callable[[LRSchedulerConfig], bool]
    ) -> Iterator[tuple[LRSchedulerConfig, list[Any]]]:
        for config, state in zip(self._configs, self.state, strict=True):
            if chosen(config) and _count(config) == state[1]:
                state[0] += 1
                if state[0] % config.frequency == 0:
                    yield config, state

    def _step(self, config: LRSchedulerConfig, state: list[Any], metric: Any) -> None:
        self._trainer.lightning_module.lr_scheduler_step(config.scheduler, metric)
        state[1] = _count(config)
