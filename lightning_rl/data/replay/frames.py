"""The observations of a replay buffer, each stored once."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_rl.core.batches import Rollout
from lightning_rl.data.replay.ledger import Ledger
from lightning_rl.data.replay.ring import Index, Ring, zeros
from lightning_rl.data.replay.shelf import Shelf
from lightning_rl.functional.tensors import Observation, each, merge_steps
from lightning_rl.spaces import MASK, Spaces


class FrameStore:
    """A `Ring` of frames, from which stacks and next observations are rebuilt by index.

    A step's next observation is the following cell's, unless its episode ended: those final observations
    are kept aside. The ring is `stack` steps longer than the replay, for the oldest step's earlier frames
    and the newest step's successor, so every stored transition can be rebuilt whole.
    """

    def __init__(self, spaces: Spaces, rows: int, num_envs: int, stack: int, device: torch.device) -> None:
        self.num_envs, self.stack, self.device, self._fields = num_envs, stack, device, spaces.fields
        self.ring = Ring(spaces.fields, rows + stack, num_envs, device)
        self.stacked = [name for name in spaces.fields if not (spaces.masked and name == MASK)]
        self.finals = each(lambda frames: frames[:0].clone(), self.ring.columns)
        cells = self.ring.rows * num_envs
        #: How many earlier frames a cell's episode has, up to those that a stack needs.
        self.age = np.zeros(cells, np.int32)
        #: Where a cell's final observation is; −1 if its episode goes on.
        self.slot = np.full(cells, -1, np.int32)
        self.free: list[int] = []
        #: Steps written per environment.
        self.time = 0
        #: Of the cells, with their ages and slots; and of the final observations.
        self._ledger, self._finals_ledger = Ledger(cells), Ledger(0)

    @property
    def final_count(self) -> int:
        return len(next(iter(self.finals.values()))) - len(self.free)

    def ended(self, time: Index, env: np.ndarray) -> np.ndarray:
        """Whether these steps were their episodes' last."""
        return self.slot[self.ring.cell(time, env)] >= 0

    def newest(self, stacked: Tensor) -> Tensor:
        """The last frame of a batch of stacks."""
        return stacked[:, -1] if self.stack > 1 else stacked

    def _index(self, cells: np.ndarray) -> Tensor:
        return torch.from_numpy(cells.astype(np.int64, copy=False)).to(self.device)

    def extend(self, rollout: Rollout, span: slice) -> None:
        done, first = rollout.done.numpy(force=True)[span], rollout.first.numpy(force=True)[span]
        steps, envs = len(done), np.arange(self.num_envs)
        self._ledger.note_span(self.time * self.num_envs, (steps + 1) * self.num_envs)
        if not self.time:  # A store that is begun in mid-episode has no earlier frames.
            first = np.vstack([np.ones_like(first[:1]), first[1:]])
        times = np.arange(self.time, self.time + steps + 1)[:, None]
        cells = self.ring.cell(times, envs)
        written = cells[:-1].ravel()
        expired = self.slot[cells[1:]]
        self.free += expired[expired >= 0].tolist()
        self.slot[cells[1:]] = -1
        blocks = {
            name: torch.cat([part[span], rollout.next_obs[name][span][-1:]])
            for name, part in rollout.obs.items()
        }
        self.ring.write(times, envs, blocks)
        if self.stack > 1:
            age = self.age[self.ring.cell(self.time - 1, envs)]
            for row, starts in zip(cells, first, strict=False):
                self.age[row] = age = np.where(starts, 0, np.minimum(age + 1, self.stack - 1))
        if done.any():
            ended = torch.from_numpy(np.flatnonzero(done)).to(rollout.reward.device)
            finals = {name: part[span].flatten(0, 1)[ended] for name, part in rollout.next_obs.items()}
            self._keep_finals(written[done.ravel()], finals)
        self.time += steps

    def cut(self, envs: np.ndarray) -> None:
        """End these environments' running episodes at their newest step."""
        self._keep_finals(self.ring.cell(self.time - 1, envs), self.ring.read(self.time, envs))

    def _keep_finals(self, cells: np.ndarray, finals: Observation) -> None:
        if len(cells) > len(self.free):
            size = len(next(iter(self.finals.values())))
            extra = max(len(cells), size // 4)
            for name, old in self.finals.items():
                self.finals[name] = grown = zeros(size + extra, *self._fields[name], self.device)
                grown[:size] = old
            self.free += range(size, size + extra)
            self._finals_ledger.grow(extra)
        left = len(self.free) - len(cells)
        self._ledger.note(cells)
        self._finals_ledger.note(np.array(self.free[left:], np.int64))
        self.slot[cells], self.free[left:] = self.free[left:][::-1], []
        for name, values in finals.items():
            self.finals[name].index_copy_(0, self._index(self.slot[cells]), values.to(self.device))

    def _history(self, time: np.ndarray, env: np.ndarray, depth: int) -> Observation:
        back = np.minimum(np.arange(depth - 1, -1, -1), self.age[self.ring.cell(time, env)][:, None])
        return self.ring.read(time[:, None] - back, env[:, None], self.stacked)

    def observation(self, time: np.ndarray, env: np.ndarray) -> Observation:
        obs = self._history(time, env, self.stack) if self.stack > 1 else {}
        rest = [name for name in self.ring.columns if name not in obs]
        return obs | self.ring.read(time, env, rest) if rest else obs

    def next_observation(self, time: np.ndarray, env: np.ndarray) -> Observation:
        obs, slot = self.ring.read(time + 1, env), self.slot[self.ring.cell(time, env)]
        if (ended := np.flatnonzero(slot >= 0)).size:
            rows, slots = self._index(ended), self._index(slot[ended])
            for name, values in obs.items():
                values.index_copy_(0, rows, self.finals[name].index_select(0, slots))
        for name, earlier in self._history(time, env, self.stack - 1).items() if self.stack > 1 else ():
            obs[name] = torch.cat([earlier, obs[name].unsqueeze(1)], 1)
        return obs

    def _cell_columns(self) -> dict[str, Tensor]:
        frames = {f"frames/{name}": column for name, column in self.ring.columns.items()}
        return frames | {"age": torch.from_numpy(self.age), "slot": torch.from_numpy(self.slot)}

    def state_dict(self, shelf: Shelf | None = None) -> dict[str, Any]:
        state = {"time": self.time, "free": torch.tensor(self.free, dtype=torch.int64)}
        if shelf:
            return state | {
                "cells": shelf.put(self._cell_columns(), self._ledger),
                "finals": shelf.put(self.finals, self._finals_ledger),
                "slots": self.final_count + len(self.free),
            }
        rows = min(self.time + 1, self.ring.rows) if self.time else 0
        filled = rows * self.num_envs
        return state | {
            "frames": merge_steps(self.ring.first_rows(rows)),
            "finals": dict(self.finals),
            "age": torch.from_numpy(self.age[:filled]),
            "slot": torch.from_numpy(self.slot[:filled]),
        }

    def load_state_dict(self, state: dict[str, Any], shelf: Shelf | None = None) -> None:
        self.time, self.free = state["time"], state["free"].tolist()
        slots = state["slots"] if shelf else len(next(iter(state["finals"].values())))
        self._finals_ledger = Ledger(slots)
        if shelf:
            self.finals = {name: zeros(slots, *self._fields[name], self.device) for name in self.finals}
            shelf.get(state["cells"], self._cell_columns(), self._ledger)
            shelf.get(state["finals"], self.finals, self._finals_ledger)
            return
        self._ledger.note(slice(filled := len(state["slot"])))
        self._finals_ledger.note(slice(slots))
        self.age[:filled], self.slot[:filled] = state["age"].numpy(), state["slot"].numpy()
        self.ring.load(state["frames"])
        self.finals = {name: state["finals"][name].to(self.device, copy=True) for name in self.finals}
