"""Sequence replay on TorchRL's slice sampling."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchrl.data import SliceSampler, TensorStorage

from lightning_rl.core.batches import Observation, ReplayNeeds, Rollout, move
from lightning_rl.data.collect.messages import head
from lightning_rl.data.replay.memory import check_fits
from lightning_rl.data.replay.transitions import DEFAULT_BYTES
from lightning_rl.errors import ConfigError
from lightning_rl.spaces import Spaces

# Columns of a stored row; the flat action follows.
REWARD, FIRST, TERMINAL, ACTION = range(4)
# Latent states lie in [−1, 1], and can be larger than an image.
LATENT_DTYPE = torch.float16


class Sequences(NamedTuple):
    """A replay batch as [time, batch, ...]. A step is an observation, and the action and reward before it.

    An episode of n actions is n + 1 steps, the final observation included. A sequence runs on into the
    same environment's next episode, where `first` is set.
    """

    obs: Observation
    action: Tensor
    reward: Tensor
    first: Tensor
    terminal: Tensor
    #: The latent state before the sequence's first step, as [batch, size].
    latent: Tensor


class _StreamSampler(SliceSampler):
    """Takes each environment's whole stream as one trajectory, whose ends it is told.

    TorchRL would look for the ends in every stored row, and assume that all streams have one cursor.
    """

    #: Each stream's oldest and newest cell as (row, environment), and its length.
    streams: tuple[Tensor, Tensor, Tensor]

    def _get_stop_and_length(self, storage: Any, fallback: bool = True) -> tuple[Tensor, Tensor, Tensor]:
        return self.streams


class SequenceReplay:
    """The latest steps of `num_envs` streams. Each new sequence is drawn once before any uniform draw.

    The streams are rings of [row, environment] cells. Each has its own cursor, since final observations
    take a cell and reset steps take none. A place in a stream is its `time`, which counts on past the wrap.
    The arguments are `Replay`'s.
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
    ) -> None:
        assert needs.length is not None and stack == 1
        self.needs, self.length, self.num_envs = needs, needs.length, num_envs
        self.device = device or torch.device("cpu")
        self.batch_device = batch_device or self.device
        width = ACTION + spaces.action_size
        step_bytes = spaces.frame_bytes + 4 * width + LATENT_DTYPE.itemsize * needs.latent_size
        least = (self.length + 1) * num_envs  # One more than the length, for the state to start from.
        if capacity is not None and capacity < least:
            raise ConfigError(
                f"--data.buffer_size must be at least {least:,}, to hold a sequence of {self.length} steps "
                f"and the step before it for each of {num_envs} environments, but is {capacity:,}."
            )
        capacity = capacity or max(min(needs.buffer_size, DEFAULT_BYTES // step_bytes), least)
        self.rows = math.ceil(capacity / num_envs)
        self.capacity = self.rows * num_envs
        check_fits(self.capacity, step_bytes, self.device)
        cells = (self.rows, num_envs)
        self.obs = {
            name: self._allocate((*cells, *shape), torch.from_numpy(np.empty(0, dtype)).dtype)
            for name, (shape, dtype) in spaces.fields.items()
        }
        self.table = self._allocate((*cells, width), torch.float32)
        self.latent = self._allocate((*cells, needs.latent_size), LATENT_DTYPE)
        #: Steps written to each stream.
        self.time = np.zeros(num_envs, np.int64)
        #: Where each stream's next fresh slice begins.
        self.fresh = np.zeros(num_envs, np.int64)
        #: Whether a stream's newest step is inside an episode.
        self.running = np.zeros(num_envs, bool)
        self.generator = torch.Generator().manual_seed(seed)
        self.storage = TensorStorage(self.table, device=self.device, ndim=2)
        self.sampler = _StreamSampler(slice_len=self.length + 1, truncated_key=None, init_key=None)
        self._drawn = (self.time[:0], self.time[:0])

    def _allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Zeros, since streams fill unevenly and their gaps are saved. numpy's take memory only when used."""
        raw = np.zeros((*shape[:-1], shape[-1] * dtype.itemsize), np.uint8)
        return torch.from_numpy(raw).view(dtype).to(self.device)

    def __len__(self) -> int:
        return int((self.time - self.oldest).sum())

    @property
    def oldest(self) -> np.ndarray:
        return np.maximum(self.time - self.rows, 0)

    @property
    def ready(self) -> bool:
        """Whether there is a sequence to draw."""
        return bool(self.time.max() > self.length)

    def _cells(self, time: np.ndarray, env: np.ndarray) -> tuple[Tensor, Tensor]:
        return torch.from_numpy(time % self.rows).to(self.device), torch.from_numpy(env).to(self.device)

    def _write(self, store: Tensor, time: np.ndarray, where: np.ndarray, values: Tensor) -> None:
        """Write [step, environment] values at their times, if the ring still holds those."""
        step, env = np.nonzero(where & (time >= self.oldest))
        if len(step):
            store[self._cells(time[step, env], env)] = values[step, env].to(store)

    def extend(self, rollout: Rollout) -> None:
        valid, done = rollout.valid.numpy(), rollout.done.numpy()
        starts = valid & (rollout.first.numpy() | np.vstack([~self.running, done[:-1]]))
        # A step adds its next observation, and before it the episode's first if it begins one.
        after = self.time - 1 + np.cumsum(valid.astype(np.int64) + starts, 0)
        self.time, self.running = after[-1] + 1, ~done[-1]
        flags = torch.stack([rollout.reward, torch.zeros_like(rollout.reward), rollout.terminated], -1)
        rows = torch.cat([flags, rollout.action], -1)
        opening = torch.zeros_like(rows)
        opening[..., FIRST] = 1
        self._write(self.table, after - 1, starts, opening)
        self._write(self.table, after, valid, rows)
        for name, store in self.obs.items():
            self._write(store, after - 1, starts, rollout.obs[name])
            self._write(store, after, valid, rollout.next_obs[name])
        # A cell gets its latent once it is acted on. No slice starts from the newest cell, and after a
        # final one the state is reset.
        self._write(self.latent, after - 1, valid, rollout.recorded["latent"])

    def cut(self, envs: np.ndarray) -> None:
        """End these environments' running episodes at their newest step."""
        self.running[envs] = False

    def batches(self, count: int, progress: float) -> Iterator[Sequences]:
        for _ in range(count):
            start, env = self._take_fresh(self.needs.batch_size)
            if missing := self.needs.batch_size - len(env):
                more = self._draw(missing, self.generator)
                start, env = np.concatenate([start, more[0]]), np.concatenate([env, more[1]])
            self._drawn = start, env
            yield self.gather(start, env)

    def peek(self, generator: torch.Generator) -> Sequences:
        """A uniform batch that leaves no trace on later ones."""
        return self.gather(*self._draw(self.needs.batch_size, generator))

    def _take_fresh(self, limit: int) -> tuple[np.ndarray, np.ndarray]:
        """The slices that tile the steps not yet trained on, oldest first."""
        self.fresh = np.maximum(self.fresh, self.oldest)
        starts, envs = list[int](), list[int]()
        while len(envs) < limit and (waiting := self.time - 1 - self.fresh).max() >= self.length:
            envs.append(env := int(waiting.argmax()))
            starts.append(self.fresh[env])
            self.fresh[env] += self.length
        return np.array(starts, np.int64), np.array(envs, np.int64)

    def _draw(self, count: int, generator: torch.Generator) -> tuple[np.ndarray, np.ndarray]:
        oldest, envs = self.oldest, np.arange(self.num_envs)
        first, last = (torch.from_numpy(np.stack([t % self.rows, envs], 1)) for t in (oldest, self.time - 1))
        self.sampler.streams = first, last, torch.from_numpy(self.time - oldest)
        self.sampler._rng = generator
        self.storage._len = self.rows
        index, _ = self.sampler.sample(self.storage, count * (self.length + 1))
        row, env = (part[:: self.length + 1].numpy().copy() for part in index)
        return oldest[env] + (row - oldest[env]) % self.rows, env

    def _steps(self, start: np.ndarray) -> np.ndarray:
        return start + np.arange(1, self.length + 1)[:, None]

    def gather(self, start: np.ndarray, env: np.ndarray) -> Sequences:
        """The sequences that follow the steps at `start`, from those steps' latent states."""
        cells = self._cells(self._steps(start), env)
        rows = self.table[cells]
        parts = (
            {name: store[cells] for name, store in self.obs.items()},
            rows[..., ACTION:],
            rows[..., REWARD],
            rows[..., FIRST] > 0,
            rows[..., TERMINAL] > 0,
            self.latent[self._cells(start, env)].float(),
        )
        return Sequences(*(move(part, self.batch_device) for part in parts))

    def write_back(self, latent: Tensor) -> None:
        """Keep the [time, batch, size] states of the batch drawn last, for later slices to start from."""
        start, env = self._drawn
        time, env = (part.ravel() for part in np.broadcast_arrays(self._steps(start), env))
        # Slices can overlap, and which of two writes to a cell lasts would be left to chance.
        _, once = np.unique(time * self.num_envs + env, return_index=True)
        once = once[time[once] >= self.oldest[env[once]]]
        self.latent[self._cells(time[once], env[once])] = latent.flatten(0, 1)[once].to(self.latent)

    def state_dict(self) -> dict[str, Any]:
        filled = min(int(self.time.max()), self.rows)
        return {
            "rows": self.rows,
            "obs": {name: head(store, filled) for name, store in self.obs.items()},
            "table": head(self.table, filled),
            "latent": head(self.latent, filled),
            "streams": [part.tolist() for part in (self.time, self.fresh, self.running)],
            "generator": self.generator.get_state(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        filled = len(state["table"])
        self.table[:filled], self.latent[:filled] = state["table"], state["latent"]
        for name, store in self.obs.items():
            store[:filled] = state["obs"][name]
        self.time, self.fresh, self.running = map(np.array, state["streams"])
        self.generator.set_state(state["generator"])
