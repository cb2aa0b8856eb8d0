"""How callbacks change what the training environments play."""

from collections.abc import Mapping, Sequence
from typing import Any

from lightning_rl.core.run import Run
from lightning_rl.envs.batch import EnvBatch
from lightning_rl.envs.source import EnvSource
from lightning_rl.envs.tasks import Task, TaskMix, read_tasks
from lightning_rl.envs.variants import try_tasks
from lightning_rl.errors import ConfigError
from lightning_rl.imports import plain


class TaskSetting:
    """The part of `EnvDataModule` that holds the tasks."""

    source: EnvSource
    current_run: Run
    envs: EnvBatch | None = None
    #: What new training episodes draw from.
    task_mix: TaskMix | None = None

    def _begin_tasks(self) -> None:
        self._tried_tasks = set[str]()
        if self.source.tasks:
            self.set_tasks(self.source.tasks)

    def set_tasks(
        self,
        tasks: Sequence[Any] | None = None,
        weights: Sequence[float] | None = None,
        factors: Mapping[str, Sequence[float]] | None = None,
        abandon: bool | None = None,
    ) -> None:
        """Change the tasks that new training episodes draw from.

        An environment adopts the change at its next reset, and marks every step and episode with its task's
        index in the list. Call this from a callback, in `setup` or later, and alike on every rank.

        Args:
            tasks: The list of tasks, as for the constructor. Default: unchanged.
            weights: The relative probability of each task. Default: unchanged, or equal if `tasks` is given.
            factors: Maps attributes of the environment to a (low, high) range. In any task, each episode
                draws a further factor for the attribute from that range. Default: unchanged.
            abandon: Truncate a running episode at once if its task has weight 0. Default: unchanged, and
                false at first.
        """
        if self.envs is None:
            raise ConfigError("Tasks can be set only during fit. Call set_tasks from a callback.")
        if not self.envs.takes_tasks:
            raise ConfigError(f"Tasks need single Gymnasium environments, and {self.source.name} is not one.")
        old = self.task_mix or TaskMix(read_tasks([Task()]), [1.0])
        listed, usual = (old.tasks, old.weights) if tasks is None else (read_tasks(tasks), [1.0] * len(tasks))
        # As plain data, which is how a checkpoint will give it back.
        mix = TaskMix(
            listed,
            plain(usual if weights is None else weights),
            plain(old.factors if factors is None else factors),
            old.abandon if abandon is None else abandon,
        )
        if self.source.lifelong and any(task.build for task in listed):
            raise ConfigError("--data.lifelong keeps one environment, so its tasks can only set and scale.")
        try_tasks(mix, self.source.make_task, self._tried_tasks)
        self.task_mix = mix

    def claim_tasks(self, option: str) -> Sequence[Task]:
        """The listed tasks, for the one callback that chooses among them."""
        if len(self.source.tasks) < 2:
            raise ConfigError(f"{option} needs at least two --data.tasks.")
        if other := self.current_run.tasks_claimed_by:
            raise ConfigError(f"{other} and {option} would both choose the task. Leave out one.")
        self.current_run.tasks_claimed_by = option
        return self.source.tasks
