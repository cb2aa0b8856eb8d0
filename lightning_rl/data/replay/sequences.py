"""Replay of sequences, for a world model."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_rl.core.batches import Drawn, ReplayNeeds, Rollout
from lightning_rl.core.memory import Estimate
from lightning_rl.data.replay.ledger import Ledger
from lightning_rl.data.replay.ring import Columns, Ring
from lightning_rl.data.replay.shelf import Shelf
from lightning_rl.data.replay.transitions import DEFAULT_BYTES, replay_part
from lightning_rl.errors import ConfigError
from lightning_rl.functional.tensors import Observation, each, move
from lightning_rl.spaces import Spaces

# Columns of a stored row; the flat action follows.
REWARD, FIRST, TERMINAL, ACTION = range(4)
# Latent states lie in [−1, 1], and can be larger than an image.
LATENT_DTYPE = np.dtype(np.float16)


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


class SequenceReplay:
    """The latest steps of `num_envs` streams. Each new sequence is drawn once before any uniform draw.

    Each stream has its own cursor, since final observations take a cell and reset steps take none. The
    arguments are `Replay`'s.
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
        part = replay_part(self.capacity, step_bytes, self.device)
        if needs.latent_size > spaces.frame_bytes:
            part = part._replace(options=f"{part.options}, or the state's size with --model.deter")
        (memory or Estimate()).add("replay", part)
        self.obs = Ring(spaces.fields, self.rows, num_envs, self.device)
        columns: Columns = {"table": ((width,), np.float32), "latent": ((needs.latent_size,), LATENT_DTYPE)}
        self.steps = Ring(columns, self.rows, num_envs, self.device)
        self._step_bytes = step_bytes
        self._ledgers = {ring: Ledger(self.capacity) for ring in (self.obs, self.steps)}
        #: Steps written to each stream.
        self.time = np.zeros(num_envs, np.int64)
        #: Where each stream's next fresh slice begins.
        self.fresh = np.zeros(num_envs, np.int64)
        #: Whether a stream's newest step is inside an episode.
        self.running = np.zeros(num_envs, bool)
        self.generator = torch.Generator().manual_seed(seed)

    def __len__(self) -> int:
        return int((self.time - self.oldest).sum())

    @property
    def oldest(self) -> np.ndarray:
        return np.maximum(self.time - self.rows, 0)

    @property
    def ready(self) -> bool:
        """Whether there is a sequence to draw."""
        return bool(self.time.max() > self.length)

    def _store(self, ring: Ring, time: np.ndarray, env: np.ndarray, values: dict[str, Tensor]) -> None:
        self._ledgers[ring].note(ring.cell(time, env))
        ring.write(time, env, values)

    def _write(self, ring: Ring, time: np.ndarray, where: np.ndarray, values: dict[str, Tensor]) -> None:
        """Write [step, environment] values at their times, if the ring still holds those."""
        step, env = np.nonzero(where & (time >= self.oldest))
        if len(step):
            self._store(ring, time[step, env], env, each(lambda part: part[step, env], values))

    def extend(self, rollout: Rollout) -> None:
        if rollout.unseen is not None and rollout.unseen.any():
            raise ConfigError(
                "A world model learns from final observations, and this environment gives none. Have it put "
                'them in info["final_obs"], or use PPO, SAC or TD3.'
            )
        valid, done, first = (x.numpy(force=True) for x in (rollout.valid, rollout.done, rollout.first))
        starts = valid & (first | np.vstack([~self.running, done[:-1]]))
        # A step adds its next observation, and before it the episode's first if it begins one.
        after = self.time - 1 + np.cumsum(valid.astype(np.int64) + starts, 0)
        self.time, self.running = after[-1] + 1, ~done[-1]
        flags = torch.stack([rollout.reward, torch.zeros_like(rollout.reward), rollout.terminated], -1)
        rows = torch.cat([flags, rollout.action], -1)
        opening = torch.zeros_like(rows)
        opening[..., FIRST] = 1
        self._write(self.steps, after - 1, starts, {"table": opening})
        self._write(self.steps, after, valid, {"table": rows})
        self._write(self.obs, after - 1, starts, rollout.obs)
        self._write(self.obs, after, valid, rollout.next_obs)
        # A cell gets its latent once it is acted on. No slice starts from the newest cell, and after a
        # final one the state is reset.
        self._write(self.steps, after - 1, valid, {"latent": rollout.recorded["latent"]})

    def cut(self, envs: np.ndarray) -> None:
        """End these environments' running episodes at their newest step."""
        self.running[envs] = False

    def draw(self, count: int, progress: float) -> Iterator[Drawn]:
        for _ in range(count):
            start, env = self._take_fresh(self.needs.batch_size)
            if missing := self.needs.batch_size - len(env):
                more = self._uniform(missing, self.generator)
                start, env = np.concatenate([start, more[0]]), np.concatenate([env, more[1]])
            yield Drawn(self.gather(start, env), self, np.stack([start, env]))

    def peek(self, generator: torch.Generator) -> Sequences:
        """A uniform batch that leaves no trace on later ones."""
        return self.gather(*self._uniform(self.needs.batch_size, generator))

    def _take_fresh(self, limit: int) -> tuple[np.ndarray, np.ndarray]:
        """The slices that tile the steps not yet trained on, oldest first."""
        self.fresh = np.maximum(self.fresh, self.oldest)
        starts, envs = list[int](), list[int]()
        while len(envs) < limit and (waiting := self.time - 1 - self.fresh).max() >= self.length:
            envs.append(env := int(waiting.argmax()))
            starts.append(self.fresh[env])
            self.fresh[env] += self.length
        return np.array(starts, np.int64), np.array(envs, np.int64)

    def _uniform(self, count: int, generator: torch.Generator) -> tuple[np.ndarray, np.ndarray]:
        """A stream, then a place in it. TorchRL's `SliceSampler` would need all streams to share a cursor."""
        places = self.time - self.oldest - self.length
        env = np.flatnonzero(places > 0)[
            torch.randint(int((places > 0).sum()), (count,), generator=generator).numpy()
        ]
        offset = torch.rand(count, generator=generator) * torch.from_numpy(places[env])
        return self.oldest[env] + offset.long().numpy(), env

    def _steps(self, start: np.ndarray) -> np.ndarray:
        return start + np.arange(1, self.length + 1)[:, None]

    def gather(self, start: np.ndarray, env: np.ndarray) -> Sequences:
        """The sequences that follow the steps at `start`, from those steps' latent states."""
        rows = self.steps.read(times := self._steps(start), env, ["table"])["table"]
        latent = self.steps.read(start, env, ["latent"])["latent"].float()
        flags = rows[..., FIRST] > 0, rows[..., TERMINAL] > 0
        batch = Sequences(self.obs.read(times, env), rows[..., ACTION:], rows[..., REWARD], *flags, latent)
        return move(batch, self.batch_device)

    def write_back(self, rows: np.ndarray, latent: Tensor) -> None:
        """Keep the [time, batch, size] states of a batch, for later slices to start from."""
        start, env = rows
        time, env = (part.ravel() for part in np.broadcast_arrays(self._steps(start), env))
        # Slices can overlap, and which of two writes to a cell lasts would be left to chance.
        _, once = np.unique(time * self.num_envs + env, return_index=True)
        once = once[time[once] >= self.oldest[env[once]]]
        self._store(self.steps, time[once], env[once], {"latent": latent.flatten(0, 1)[once]})

    @property
    def filled_bytes(self) -> int:
        return len(self) * self._step_bytes

    def state_dict(self, shelf: Shelf | None = None) -> dict[str, Any]:
        stored: dict[str, Any]
        if shelf:
            obs, steps = (shelf.put(ring.columns, self._ledgers[ring]) for ring in (self.obs, self.steps))
            stored = {"obs": obs, "steps": steps}
        else:
            filled = int(self.time.max())
            stored = {"obs": self.obs.first_rows(filled), **self.steps.first_rows(filled)}
        return stored | {
            "rows": self.rows,
            "streams": [part.tolist() for part in (self.time, self.fresh, self.running)],
            "generator": self.generator.get_state(),
        }

    def load_state_dict(self, state: dict[str, Any], shelf: Shelf | None = None) -> None:
        self.time, self.fresh, self.running = map(np.array, state["streams"])
        self.generator.set_state(state["generator"])
        if shelf:
            for name, ring in (("obs", self.obs), ("steps", self.steps)):
                shelf.get(state[name], ring.columns, self._ledgers[ring])
            return
        self.steps.load(state)
        self.obs.load(state["obs"])
        for ledger in self._ledgers.values():
            ledger.note(slice(self.time.max() * self.num_envs))
