"""A replay of transitions."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_rl.core.batches import Drawn, ReplayNeeds, Rollout, Transitions
from lightning_rl.core.memory import Estimate, Part
from lightning_rl.data.replay.frames import FrameStore
from lightning_rl.data.replay.ledger import Ledger
from lightning_rl.data.replay.priorities import Priorities
from lightning_rl.data.replay.ring import Index
from lightning_rl.data.replay.shelf import Shelf
from lightning_rl.errors import ConfigError
from lightning_rl.functional.returns import n_step_return
from lightning_rl.functional.tensors import head, move, split_rows
from lightning_rl.spaces import Spaces

# Columns of a stored row; the flat action follows. One tensor is several times cheaper than a TensorDict.
REWARD, TERMINATED, TRUNCATED, VALID, ACTION = range(5)
BYTES_PER_DRAW = 2**20
# What observations may take when the user sets no capacity.
DEFAULT_BYTES = 2 * 2**30
# Ended episodes from which their rate is taken.
FINALS_TO_JUDGE = 50


def replay_part(steps: int, bytes_each: float, device: torch.device, also: str = "") -> Part:
    return Part(steps * bytes_each, f"a replay of {steps:,} steps{also}", "--data.buffer_size", device)


class Replay:
    """The latest `capacity` steps of `num_envs` streams, sampled uniformly or by priority.

    Observations are in a `FrameStore`, since a row that held its own would keep each frame 2 × `stack` times.
    """

    def __init__(
        self,
        spaces: Spaces,
        needs: ReplayNeeds,
        capacity: int | None,
        num_envs: int,
        stack: int = 1,
        seed: int = 0,
        device: torch.device | None = None,
        batch_device: torch.device | None = None,
        memory: Estimate | None = None,
    ) -> None:
        self.needs, self.num_envs = needs, num_envs
        self.device = device or torch.device("cpu")
        self.batch_device = batch_device or self.device
        width, frame_bytes = ACTION + spaces.action_size, spaces.frame_bytes
        capacity = capacity or min(needs.buffer_size, max(DEFAULT_BYTES // frame_bytes, 1))
        self.rows = math.ceil(capacity / num_envs)
        self.capacity = self.rows * num_envs
        self._memory, self._frame_bytes = memory or Estimate(), frame_bytes
        self._row_bytes = frame_bytes + 4 * width + (16 if needs.priority else 8)
        self._memory.add("replay", replay_part(self.capacity, self._row_bytes, self.device))
        self.frames = FrameStore(spaces, self.rows, num_envs, stack, self.device)
        self.table = torch.empty(self.capacity, width, device=self.device)
        self._ledger = Ledger(self.capacity)
        self.generator = torch.Generator().manual_seed(seed)
        self.priorities = needs.priority and Priorities(self.capacity, *needs.priority, self.generator)
        # Each draw has a fixed cost, so uniform batches are drawn many at a time. Priorities change between.
        at_once = BYTES_PER_DRAW // (max(2 * stack * frame_bytes, needs.n_step) * needs.batch_size)
        self._batches_per_draw = 1 if needs.priority else max(at_once, 1)
        #: The rows that are never drawn. It repeats their column, so that no draw reads from the device.
        self._has_invalid, self._invalid = False, np.zeros(self.capacity, bool)

    def __len__(self) -> int:
        return min(self.frames.time * self.num_envs, self.capacity)

    def extend(self, rollout: Rollout) -> None:
        usable = rollout.valid
        if rollout.unseen is not None:
            # A time limit with no final observation has nothing to bootstrap from.
            usable = usable & (rollout.terminated | ~rollout.unseen)
        columns = torch.stack([rollout.reward, rollout.terminated, rollout.truncated, usable], -1)
        rows, unusable = torch.cat([columns, rollout.action], -1).to(self.device), ~usable.numpy(force=True)
        self._has_invalid = self._has_invalid or bool(unusable.any())
        counted = self.frames.final_count
        self._ledger.note_span(self.frames.time * self.num_envs, len(rows) * self.num_envs)
        for start in range(0, len(rows), self.rows):
            span = slice(start, start + self.rows)
            self._write(rows[span], unusable[span])
            self.frames.extend(rollout, span)
        if self.frames.final_count > counted:
            self._count_finals()

    def _write(self, rows: Tensor, unusable: np.ndarray) -> None:
        """The next steps, as [time, environment, ...]."""
        places = (self.frames.time * self.num_envs + np.arange(unusable.size)) % self.capacity
        self.table.index_copy_(0, torch.from_numpy(places).to(self.device), rows.flatten(0, 1))
        self._invalid[places] = unusable.ravel()
        if self.priorities is not None:
            self.priorities.add(places)
            if len(invalid := places[unusable.ravel()]):
                self.priorities.update(invalid, torch.zeros(len(invalid)))

    def _count_finals(self) -> None:
        """How often episodes end shows only in playing. Finals count twice: their store is copied to grow."""
        if (finals := self.frames.final_count) >= FINALS_TO_JUDGE and len(self) < self.capacity:
            size = self._row_bytes + 2 * self._frame_bytes * finals / len(self)
            also = f" and their final observations, one in {len(self) / finals:,.0f} steps so far"
            self._memory.add("replay", replay_part(self.capacity, size, self.device, also))

    def cut(self, envs: np.ndarray) -> None:
        """Mark these environments' running episodes as truncated at their newest step."""
        if self.frames.time:
            running = envs[~self.frames.ended(self.frames.time - 1, envs)]
            self._ledger.note((self.frames.time - 1) % self.rows * self.num_envs + running)
            self.table[self._row(self.frames.time - 1, running), TRUNCATED] = 1
            self.frames.cut(running)

    def _row(self, time: Index, env: np.ndarray) -> Tensor:
        return torch.from_numpy(time % self.rows * self.num_envs + env).to(self.device)

    def draw(self, count: int, progress: float) -> Iterator[Drawn]:
        size = self.needs.batch_size
        if self.priorities is not None:
            self.priorities.anneal(progress)
        for done in range(0, count, self._batches_per_draw):
            wanted = min(self._batches_per_draw, count - done)
            index, weight = self._valid_sample(wanted * size)
            rows = index.numpy()
            batch = self.gather(rows)._replace(weight=weight)
            if self.batch_device != self.device or weight is not None:
                batch = move(batch, self.batch_device)
            parts = [batch] if wanted == 1 else split_rows(batch, size)
            yield from map(Drawn, parts, itertools.repeat(self), rows.reshape(wanted, size))

    def _sample(self, count: int) -> tuple[Tensor, Tensor | None]:
        if self.priorities is not None:
            return self.priorities.sample(count)
        return torch.randint(len(self), (count,), generator=self.generator), None

    def _valid_sample(self, count: int) -> tuple[Tensor, Tensor | None]:
        index, weight = self._sample(count)
        while self._has_invalid and (invalid := torch.from_numpy(self._invalid[index.numpy()])).any():
            if self._invalid[: len(self)].all():
                raise ConfigError(
                    "The replay holds only reset steps, or time limits with no final observation. Raise "
                    "--data.buffer_size or --data.warmup_steps."
                )
            index[invalid], again = self._sample(int(invalid.sum()))
            if weight is not None and again is not None:
                weight[invalid] = again
        # Relative to the batch's largest: the buffer's rarest row would shrink every step.
        return index, None if weight is None else (weight / weight.max()).float()

    def locate(self, index: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """These rows' times and environments, as `frames` takes them."""
        newest, (row, env) = self.frames.time - 1, np.divmod(index, self.num_envs)
        return newest - (newest - row) % self.rows, env

    def _ahead(self, time: np.ndarray, env: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The times that n-step sums span, as [n, batch], and the last of them that each sum reaches."""
        times = time + np.arange(self.needs.n_step)[:, None]
        stops = self.frames.ended(times, env) | (times >= self.frames.time - 1)
        if self._has_invalid:
            stops |= self._invalid[(times + 1) % self.rows * self.num_envs + env]
        stops[-1] = True
        return times, time + stops.argmax(0)

    def steps(self, index: np.ndarray) -> tuple[Transitions, Tensor]:
        """The single steps that these rows' n-step sums span, n × batch of them, on the batches' device.

        Also each step's weight in its sum, as [n, batch]: γᵏ, or 0 after the sum's end.
        """
        time, env = self.locate(index)
        times, last = self._ahead(time, env)
        weight = self.needs.gamma ** (times - time) * (times <= last)
        single = self.gather((np.minimum(times, last) % self.rows * self.num_envs + env).ravel(), True)
        return move(single, self.batch_device), torch.from_numpy(weight).float().to(self.batch_device)

    def gather(self, index: np.ndarray, single: bool = False) -> Transitions:
        """The transitions from these rows. n-step sums stop at an episode's end or the newest step."""
        needs, (time, env) = self.needs, self.locate(index)
        rows = self.table.index_select(0, torch.from_numpy(index).to(self.device))
        if needs.n_step == 1 or single:
            last = time
            reward, discount = rows[:, REWARD].contiguous(), needs.gamma * (1 - rows[:, TERMINATED])
        else:
            times, last = self._ahead(time, env)
            ahead = self.table[self._row(np.minimum(times, last), env)]
            length = torch.from_numpy(last - time + 1).to(self.device)
            reward, discount = n_step_return(
                ahead[..., REWARD], ahead[..., TERMINATED] > 0, length, needs.gamma
            )
        obs, next_obs = self.frames.observation(time, env), self.frames.next_observation(last, env)
        return Transitions(obs, rows[:, ACTION:].contiguous(), reward, discount, next_obs)

    def write_back(self, rows: np.ndarray, priorities: Tensor) -> None:
        assert self.priorities is not None
        self.priorities.update(rows, priorities)

    @property
    def filled_bytes(self) -> int:
        return len(self) * self._row_bytes + self.frames.final_count * self._frame_bytes

    def state_dict(self, shelf: Shelf | None = None) -> dict[str, Any]:
        """The filled rows only."""
        state: dict[str, Any] = {
            "table": shelf.put({"table": self.table}, self._ledger) if shelf else head(self.table, len(self)),
            "frames": self.frames.state_dict(shelf),
            "generator": self.generator.get_state(),
        }
        if self.priorities is not None and len(self):
            priorities, state["max_priority"] = self.priorities.read(len(self))
            state["priorities"] = shelf.put_whole(priorities) if shelf else priorities
        return state

    def load_state_dict(self, state: dict[str, Any], shelf: Shelf | None = None) -> None:
        self.frames.load_state_dict(state["frames"], shelf)
        self.generator.set_state(state["generator"])
        if not (filled := len(self)):
            return
        table, priorities = state["table"], state.get("priorities", ())
        if shelf:
            table = torch.empty(filled, self.table.shape[1])
            shelf.get(state["table"], {"table": table}, self._ledger)
            priorities = priorities and shelf.get_whole(priorities, torch.empty(filled, dtype=torch.float32))
        else:
            self._ledger.note(slice(filled))
        self.table[:filled] = table.to(self.device)
        self._invalid[: len(table)] = (table[:, VALID] == 0).numpy()
        self._has_invalid = bool(self._invalid.any())
        if self.priorities is not None:
            self.priorities.restore(priorities, state["max_priority"])
