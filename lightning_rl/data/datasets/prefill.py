"""A data set beside an online run's replay."""

import functools
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from lightning_rl.core.algorithm import Algorithm
from lightning_rl.core.batches import BatchSource, Drawn
from lightning_rl.data.datasets.demands import check_demands
from lightning_rl.data.datasets.sampling import Sampler
from lightning_rl.data.replay.transitions import Replay
from lightning_rl.envs.source import EnvSource
from lightning_rl.errors import ConfigError
from lightning_rl.functional.tensors import each
from lightning_rl.spaces import Spaces


def open_prefill(
    dataset: str | os.PathLike[str] | Mapping[str, Any],
    source: EnvSource,
    spaces: Spaces,
    algorithm: Algorithm,
    seed: int,
    device: torch.device,
    columns: Mapping[str, Any] | None = None,
) -> Sampler:
    from lightning_rl.data.datasets.opening import open_table  # Most runs need not import Minari.

    assert algorithm.needs.replay is not None
    table = open_table(dataset, source, spaces, columns=columns)
    check_demands(algorithm, table)
    if not table.spaces.same_as(spaces):
        raise ConfigError(
            f"{table.name} does not obey the environment's masks. Pass --data.action_masks false."
        )
    return Sampler(
        table, np.arange(len(table.ends)), algorithm.needs.replay, seed, algorithm.frame_stack, device
    )


def _splice(split: int, stored: torch.Tensor, fresh: torch.Tensor) -> torch.Tensor:
    return torch.cat([stored[:split], fresh[split:]])


class Prefilled(BatchSource):
    """Draws each batch from both. The data set stays mapped, is never evicted and is in no checkpoint.

    With no `share` of its own, each of its steps is as likely as each step of the replay.
    """

    def __init__(self, replay: Replay, dataset: Sampler, share: float | None) -> None:
        self.replay, self.dataset, self.share = replay, dataset, share

    def draw(self, count: int, progress: float) -> Iterator[Drawn]:
        old = len(self.dataset)
        share = old / (old + len(self.replay)) if self.share is None else self.share
        for stored, fresh in zip(self.dataset.batches(count), self.replay.draw(count, progress), strict=True):
            # Rounded at random, or a share below half a row would never be drawn.
            split = int(share * self.replay.needs.batch_size + float(torch.rand(())))
            yield Drawn(each(functools.partial(_splice, split), stored, fresh.batch), self)
