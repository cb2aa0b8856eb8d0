"""Drawing batches from some of a table's episodes."""

import copy
import math
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from lightning_rl.core.batches import BatchSource, Drawn, ReplayNeeds, Transitions
from lightning_rl.data.datasets.table import Table, steps_per_chunk
from lightning_rl.data.replay.transitions import BYTES_PER_DRAW
from lightning_rl.errors import ConfigError
from lightning_rl.functional.tensors import each
from lightning_rl.networks.preprocess import Preprocess


class Sampler(BatchSource):
    """Draws steps uniformly; or, where `needs.groups` asks, episodes or tasks and then steps of each.

    Its index grows with the episodes and not with the steps. Draws depend on the seed and on how many came
    before, and not on how they were divided among calls. `stretch` is the part of each episode to draw from.
    """

    def __init__(
        self,
        table: Table,
        episodes: np.ndarray,
        needs: ReplayNeeds,
        seed: int,
        stack: int = 1,
        device: torch.device | None = None,
        stretch: slice = slice(None),
    ) -> None:
        self.table, self.needs, self.stack, self.device = table, needs, stack, device
        by = needs.groups.by if needs.groups else None
        keys = {"episode": episodes, "task": table.task[episodes], None: np.zeros_like(episodes)}[by]
        order = np.argsort(keys, kind="stable")
        #: Sorted so that each group's steps are one run of places.
        self.episodes = episodes[order]
        self._starts, ends = table.starts[self.episodes], table.ends[self.episodes]
        ends = ends if stretch.stop is None else np.minimum(self._starts + stretch.stop, ends)
        self._starts = self._starts + (stretch.start or 0)
        self._places = np.concatenate([[0], np.cumsum(ends - self._starts)])
        firsts = np.unique(keys[order], return_index=True)[1]
        self._bounds = self._places[[*firsts, -1]]
        self.generator = np.random.default_rng(seed)

    def __len__(self) -> int:
        return int(self._places[-1])

    def reseeded(self, seed: int) -> "Sampler":
        """A copy that draws independently of this one."""
        other = copy.copy(self)
        other.generator = np.random.default_rng(seed)
        return other

    def _rows(self, places: np.ndarray) -> np.ndarray:
        index = np.searchsorted(self._places, places, "right") - 1
        return self._starts[index] + places - self._places[index]

    def _steps(self, group: np.ndarray, uniform: np.ndarray) -> Transitions:
        """For each number in [0, 1), a step of the group that it is broadcast against."""
        low, high = self._bounds[group], self._bounds[group + 1]
        rows = self._rows(low + (uniform * (high - low)).astype(np.int64))
        flat = self.table.gather(rows.ravel(), self.needs.gamma, self.needs.n_step, self.stack)
        return each(lambda part: part.to(self.device).reshape(*rows.shape, *part.shape[1:]), flat)

    def batches(self, count: int) -> Iterator[Transitions]:
        size, groups = self.needs.batch_size, self.needs.groups
        shape = (groups.count, 1 + size) if groups else (1 + size,)
        batch_bytes = 2 * self.stack * self.table.spaces.frame_bytes * math.prod(shape)
        at_once = max(BYTES_PER_DRAW // batch_bytes, 1)
        for done in range(0, count, at_once):
            uniform = self.generator.random((min(at_once, count - done), *shape))
            group = (uniform[..., :1] * (len(self._bounds) - 1)).astype(np.int64)
            drawn = self._steps(group, uniform[..., 1:])
            yield from (each(operator.itemgetter(index), drawn) for index in range(len(uniform)))

    def draw(self, count: int, progress: float) -> Iterator[Drawn]:
        return (Drawn(batch, self) for batch in self.batches(count))

    def measure(self, preprocess: Preprocess) -> None:
        """Give a policy that standardises its observations the statistics of all of these."""
        size = steps_per_chunk(self.table.spaces)
        for start in range(0, len(self) if preprocess.normalize else 0, size):
            places = np.arange(start, min(start + size, len(self)))
            preprocess.observe(self.table.observation(self._rows(places)))

    def state_dict(self) -> dict[str, Any]:
        return {"generator": self.generator.bit_generator.state, "fingerprint": self.table.fingerprint}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["fingerprint"] != self.table.fingerprint:
            raise ConfigError(
                f"The data set {self.table.name} has changed since the run began. Start a new run; "
                "--init_from keeps the weights."
            )
        self.generator.bit_generator.state = state["generator"]
