"""Recent episodes, from which to draw steps that lie a given time apart."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_rl.core.batches import Rollout
from lightning_rl.data.replay.ring import Columns, Ring
from lightning_rl.functional.tensors import Observation, each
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
    """Steps with their episodes' numbers. `Replay` keeps no episode bounds, and PPO has none."""

    def __init__(self, spaces: Spaces, capacity: int, num_envs: int, window: int | None = None) -> None:
        """For a lifelong run, each `window` of steps stands in for an episode."""
        self.window = window
        self.rows = math.ceil(min(capacity, MAX_BYTES // spaces.frame_bytes + 1) / num_envs)
        self.obs = Ring(spaces.fields, self.rows, num_envs)
        #: Episodes are numbered as they begin; −1 marks a step that was spent on a reset.
        columns: Columns = {"action": ((spaces.action_size,), np.float32), "episode": ((), np.int64)}
        self.steps, self._envs = Ring(columns, self.rows, num_envs), np.arange(num_envs)
        self.running, self.begun, self.time = torch.full((num_envs,), -1), 0, 0

    def extend(self, rollout: Rollout) -> None:
        first = rollout.first.clone()
        first[0] |= self.running < 0
        if self.window:
            first[-self.time % self.window :: self.window] = True
        numbers = torch.where(first, first.flatten().cumsum(0).view_as(first) - 1 + self.begun, self.running)
        episode = numbers.cummax(0).values
        self.running, self.begun = episode[-1].clone(), self.begun + int(first.sum())
        times = np.arange(self.time, self.time + len(first))[-self.rows :, None]
        steps = {"action": rollout.action, "episode": episode.where(rollout.valid, -1)}
        for ring, values in ((self.obs, rollout.obs), (self.steps, steps)):
            ring.write(times, self._envs, each(lambda part: part[-self.rows :], values))
        self.time += len(first)

    def spans(self, held_out: bool | None = None) -> Spans:
        """The steps of the test episodes, of the others, or of all; episode by episode, in order of time."""
        times = np.arange(max(self.time - self.rows, 0), self.time)
        episode = self.steps.read(times, self._envs[:, None], ["episode"])["episode"].numpy().ravel()
        env, time = np.divmod(np.arange(len(episode)), len(times))
        starts = np.flatnonzero(np.diff(episode, prepend=-2))
        lengths = np.diff(starts, append=len(episode))
        time = times[time]
        start = time[starts].repeat(lengths)
        chosen = episode >= 0
        if held_out is not None:
            chosen &= (episode % HELD_OUT_EVERY == 1) == held_out
        return Spans(time, env, start, start + (lengths - 1).repeat(lengths)).where(chosen)

    def observations(self, time: np.ndarray, env: np.ndarray) -> Observation:
        return self.obs.read(time, env)

    def actions(self, time: np.ndarray, env: np.ndarray) -> Tensor:
        return self.steps.read(time, env, ["action"])["action"]

    def state_dict(self) -> dict[str, Any]:
        columns = [part for ring in (self.obs, self.steps) for part in ring.first_rows(self.time).values()]
        return {"columns": columns, "running": self.running, "begun": self.begun, "time": self.time}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        *obs, action, episode = state["columns"]
        self.obs.load(dict(zip(self.obs.columns, obs, strict=True)))
        self.steps.load({"action": action, "episode": episode})
        self.running, self.begun, self.time = state["running"], state["begun"], state["time"]
