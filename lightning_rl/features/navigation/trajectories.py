"""Recent episodes, from which to draw steps that lie a given time apart."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_rl.core.batches import Observation, Rollout
from lightning_rl.data.collect.messages import head
from lightning_rl.spaces import Spaces

#: One episode in this many is kept for testing.
HELD_OUT_EVERY = 10
#: What the observations may take.
MAX_BYTES = 2**29


class Spans(NamedTuple):
    """Stored steps, each with the first and last stored time of its episode."""

    time: np.ndarray
    env: np.ndarray
    start: np.ndarray
    end: np.ndarray

    def where(self, chosen: np.ndarray) -> "Spans":
        return Spans(*(part[chosen] for part in self))

    def draw(self, count: int, rng: np.random.Generator) -> "Spans":
        return self.where(rng.integers(len(self.time), size=count))


class TrajectoryBuffer:
    """A ring of [time, environment] steps. `Replay` keeps no episode bounds, and PPO has none."""

    def __init__(self, spaces: Spaces, capacity: int, num_envs: int, window: int | None = None) -> None:
        """For a lifelong run, each `window` of steps stands in for an episode."""
        self.window = window
        self.rows = math.ceil(min(capacity, MAX_BYTES // spaces.frame_bytes + 1) / num_envs)
        cells = (self.rows, num_envs)
        self.obs = {
            name: torch.from_numpy(np.empty((*cells, *shape), dtype))
            for name, (shape, dtype) in spaces.fields.items()
        }
        self.action = torch.empty(*cells, spaces.action_size)
        #: Episodes are numbered as they begin; −1 marks a step that was spent on a reset.
        self.episode = torch.empty(cells, dtype=torch.int64)
        self.running, self.begun, self.time = torch.full((num_envs,), -1), 0, 0

    def extend(self, rollout: Rollout) -> None:
        first = rollout.first.clone()
        first[0] |= self.running < 0
        if self.window:
            first[-self.time % self.window :: self.window] = True
        numbers = torch.where(first, first.flatten().cumsum(0).view_as(first) - 1 + self.begun, self.running)
        episode = numbers.cummax(0).values
        self.running, self.begun = episode[-1].clone(), self.begun + int(first.sum())
        rows = torch.arange(self.time, self.time + len(first))[-self.rows :] % self.rows
        fresh = [*(rollout.obs[name] for name in self.obs), rollout.action, episode.where(rollout.valid, -1)]
        for stored, values in zip(self._columns(), fresh, strict=True):
            stored[rows] = values[-self.rows :]
        self.time += len(first)

    def _columns(self) -> list[Tensor]:
        return [*self.obs.values(), self.action, self.episode]

    def spans(self, held_out: bool | None = None) -> Spans:
        """The steps of the test episodes, of the others, or of all; episode by episode, in order of time."""
        times = np.arange(max(self.time - self.rows, 0), self.time)
        episode = self.episode.numpy()[times % self.rows].T.ravel()
        env, time = np.divmod(np.arange(len(episode)), len(times))
        starts = np.flatnonzero(np.diff(episode, prepend=-2))
        lengths = np.diff(starts, append=len(episode))
        time = times[time]
        start = time[starts].repeat(lengths)
        chosen = episode >= 0
        if held_out is not None:
            chosen &= (episode % HELD_OUT_EVERY == 1) == held_out
        return Spans(time, env, start, start + (lengths - 1).repeat(lengths)).where(chosen)

    def _take(self, stored: Tensor, time: np.ndarray, env: np.ndarray) -> Tensor:
        return stored.flatten(0, 1).index_select(
            0, torch.from_numpy(time % self.rows * stored.shape[1] + env)
        )

    def observations(self, time: np.ndarray, env: np.ndarray) -> Observation:
        return {name: self._take(part, time, env) for name, part in self.obs.items()}

    def actions(self, time: np.ndarray, env: np.ndarray) -> Tensor:
        return self._take(self.action, time, env)

    def state_dict(self) -> dict[str, Any]:
        columns = [head(part, self.time) for part in self._columns()]
        return {"columns": columns, "running": self.running, "begun": self.begun, "time": self.time}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for stored, saved in zip(self._columns(), state["columns"], strict=True):
            stored[: len(saved)] = saved
        self.running, self.begun, self.time = state["running"], state["begun"], state["time"]
