"""Where a datamodule's fresh experience comes from."""

from typing import Any

import numpy as np

from lightning_rl.core.batches import Rollout
from lightning_rl.core.policy import Policy
from lightning_rl.data.collect.collector import RolloutCollector
from lightning_rl.envs.adapters.gymnasium import EnvBatch
from lightning_rl.envs.adapters.torchrl import close_envs, open_collector, spaces_of
from lightning_rl.envs.source import EnvSource
from lightning_rl.envs.tasks import TaskMix


class Supply:
    """Environments and a collector in the learner's own process, acting with the learner's own policy."""

    def __init__(self, source: EnvSource, num_envs: int) -> None:
        self.source = source
        envs: Any = source.open(num_envs)
        self._envs = envs
        self._collector: RolloutCollector | None = None
        #: Whether the environments are TorchRL's.
        self.stock = not isinstance(self._envs, EnvBatch)
        self.spaces = spaces_of(self._envs, source.action_masks, source.like)
        self.num_envs: int = self._envs.batch_size[0] if self.stock else self._envs.num_envs
        self.takes_tasks = not self.stock and self._envs.takes_tasks
        #: Whether a round's steps are known beforehand. A vector environment can spend some on resets.
        self.regular = self.stock or self._envs.steps_every_copy
        #: What new episodes draw from.
        self.tasks: TaskMix | None = None
        #: About the last `collect`.
        self.metrics: dict[str, float] = {}

    @property
    def steps_taken(self) -> int:
        """Steps into the `collect` under way, where that is known."""
        return 0 if self._collector is None else self._collector.steps_taken

    def start(self, policy: Policy, compiled: bool, seed: int, saved: dict[str, Any] | None) -> np.ndarray:
        """Begin, or go on from a snapshot. Returns which environments began a new episode."""
        self._collector = open_collector(self._envs, policy, compiled)
        return self._collector.open(seed, self.tasks, saved)

    def collect(self, steps: int, episodes: int, random_steps: int) -> Rollout:
        assert self._collector is not None
        self._collector.assign(self.tasks)
        return self._collector.collect(steps, episodes, random_steps)

    def snapshot(self) -> dict[str, Any]:
        assert self._collector is not None
        return self._collector.snapshot()

    def close(self) -> None:
        if self._collector is not None:
            self._collector.shutdown(close_env=False)
        close_envs(self._envs)
