"""The `info` of each step in a replay."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from lightning_rl.core.batches import Rollout
from lightning_rl.data.replay.transitions import Replay
from lightning_rl.features.goals.infos import InfoLayout


class StoredInfos:
    """A row for each of the replay's. `replay` gives that, since a run may replace it with an empty one."""

    def __init__(self, layout: InfoLayout, replay: Callable[[], Replay]) -> None:
        self.layout, self._replay, self._filled = layout, replay, 0
        self._rows = np.full((replay().capacity, layout.width), np.nan)

    def add(self, rollout: Rollout) -> None:
        """Just before the replay gets the rollout."""
        assert rollout.carried is not None
        replay, rows = self._replay(), rollout.carried.flatten(0, 1).numpy(force=True)
        places = replay.frames.time * replay.num_envs + np.arange(len(rows))
        self._rows[places[-replay.capacity :] % replay.capacity] = rows[-replay.capacity :]
        self._filled = min(int(places[-1]) + 1, replay.capacity)

    def at(self, index: np.ndarray) -> list[dict[Any, Any]]:
        return list(map(self.layout.unpack, self._rows[index]))

    def snapshot(self) -> torch.Tensor:
        return torch.from_numpy(self._rows[: self._filled].copy())

    def restore(self, rows: torch.Tensor) -> None:
        self._filled = len(rows)
        self._rows[: len(rows)] = rows.numpy()
