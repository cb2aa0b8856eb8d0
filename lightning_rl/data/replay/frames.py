"""The observations of a replay buffer, each stored once."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_rl.core.batches import Observation, Rollout
from lightning_rl.data.collect.messages import head
from lightning_rl.spaces import MASK, Spaces


class FrameStore:
    """A ring of [time, environment] cells, from which stacks and next observations are rebuilt by index.

    A step's next observation is the following cell's, unless its episode ended: those final observations
    are kept aside. The ring is `stack` steps longer than the replay, for the oldest step's earlier frames
    and the newest step's successor, so every stored transition can be rebuilt whole.
    """

    def __init__(self, spaces: Spaces, rows: int, num_envs: int, stack: int, device: torch.device) -> None:
        self.num_envs, self.stack, self.device = num_envs, stack, device
        self.rows = rows + stack
        self.stacked = [name for name in spaces.fields if not (spaces.masked and name == MASK)]
        cells = self.rows * num_envs
        self.frames, self.finals = {}, {}
        for name, (shape, dtype) in spaces.fields.items():
            self.finals[name] = torch.from_numpy(np.empty((0, *shape), dtype)).to(device)
            self.frames[name] = self.finals[name].new_empty((cells, *shape))
        #: How many earlier frames a cell's episode has, up to those that a stack needs.
        self.age = np.zeros(cells, np.int32)
        #: Where a cell's final observation is; −1 if its episode goes on.
        self.slot = np.full(cells, -1, np.int32)
        self.free: list[int] = []
        #: Steps written per environment.
        self.time = 0

    def cell(self, time: Any, env: Any) -> np.ndarray:
        return time % self.rows * self.num_envs + env

    def _index(self, cells: np.ndarray) -> Tensor:
        return torch.from_numpy(cells.astype(np.int64, copy=False)).to(self.device)

    def extend(self, rollout: Rollout, span: slice) -> None:
        done, first = rollout.done.numpy()[span], rollout.first.numpy()[span]
        steps, envs = len(done), np.arange(self.num_envs)
        if not self.time:  # A store that is begun in mid-episode has no earlier frames.
            first = np.vstack([np.ones_like(first[:1]), first[1:]])
        cells = self.cell(np.arange(self.time, self.time + steps + 1)[:, None], envs)
        written = cells[:-1].ravel()
        expired = self.slot[cells[1:]]
        self.free += expired[expired >= 0].tolist()
        self.slot[cells[1:]] = -1
        index = self._index(cells.ravel())
        for name, frames in self.frames.items():
            block = torch.cat([rollout.obs[name][span], rollout.next_obs[name][span][-1:]])
            frames.index_copy_(0, index, block.flatten(0, 1).to(self.device))
        if self.stack > 1:
            age = self.age[self.cell(self.time - 1, envs)]
            for row, starts in zip(cells, first, strict=False):
                self.age[row] = age = np.where(starts, 0, np.minimum(age + 1, self.stack - 1))
        if done.any():
            ended = torch.from_numpy(done)
            self._keep_finals(written[done.ravel()], {k: v[span][ended] for k, v in rollout.next_obs.items()})
        self.time += steps

    def cut(self, envs: np.ndarray) -> None:
        """End these environments' running episodes at their newest step."""
        ahead = self._index(self.cell(self.time, envs))
        self._keep_finals(self.cell(self.time - 1, envs), {k: v[ahead] for k, v in self.frames.items()})

    def _keep_finals(self, cells: np.ndarray, finals: Observation) -> None:
        if len(cells) > len(self.free):
            size = len(next(iter(self.finals.values())))
            extra = max(len(cells), size // 4)
            for name, old in self.finals.items():
                self.finals[name] = torch.cat([old, old.new_zeros((extra, *old.shape[1:]))])
            self.free += range(size, size + extra)
        self.slot[cells] = [self.free.pop() for _ in cells]
        for name, values in finals.items():
            self.finals[name].index_copy_(0, self._index(self.slot[cells]), values.to(self.device))

    def _history(self, time: np.ndarray, env: np.ndarray, depth: int) -> Tensor:
        back = np.minimum(np.arange(depth - 1, -1, -1), self.age[self.cell(time, env)][:, None])
        return self._index(self.cell(time[:, None] - back, env[:, None]))

    def observation(self, time: np.ndarray, env: np.ndarray) -> Observation:
        index = self._index(self.cell(time, env))
        if self.stack == 1:
            return {name: frames.index_select(0, index) for name, frames in self.frames.items()}
        history = self._history(time, env, self.stack)
        return {
            name: frames[history if name in self.stacked else index] for name, frames in self.frames.items()
        }

    def next_observation(self, time: np.ndarray, env: np.ndarray) -> Observation:
        index, slot = self._index(self.cell(time + 1, env)), self.slot[self.cell(time, env)]
        obs = {name: frames.index_select(0, index) for name, frames in self.frames.items()}
        if (ended := np.flatnonzero(slot >= 0)).size:
            rows, slots = self._index(ended), self._index(slot[ended])
            for name, values in obs.items():
                values.index_copy_(0, rows, self.finals[name].index_select(0, slots))
        if self.stack > 1:
            history = self._history(time, env, self.stack - 1)
            for name in self.stacked:
                obs[name] = torch.cat([self.frames[name][history], obs[name].unsqueeze(1)], 1)
        return obs

    def state_dict(self) -> dict[str, Any]:
        filled = min(self.time + 1, self.rows) * self.num_envs if self.time else 0
        return {
            "time": self.time,
            "frames": {name: head(frames, filled) for name, frames in self.frames.items()},
            "finals": dict(self.finals),
            "age": torch.from_numpy(self.age[:filled]),
            "slot": torch.from_numpy(self.slot[:filled]),
            "free": torch.tensor(self.free, dtype=torch.int64),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        filled = len(state["slot"])
        self.time, self.free = state["time"], state["free"].tolist()
        self.age[:filled], self.slot[:filled] = state["age"].numpy(), state["slot"].numpy()
        for name, frames in self.frames.items():
            frames[:filled] = state["frames"][name]
            self.finals[name] = state["finals"][name].to(self.device, copy=True)
