"""A data set as flat arrays in files, which are mapped and never loaded."""

import mmap
from collections.abc import Collection
from pathlib import Path

import numpy as np
import torch

from lightning_rl.core.batches import Transitions
from lightning_rl.data.datasets.cache import digest
from lightning_rl.errors import ConfigError
from lightning_rl.functional.returns import n_step_return
from lightning_rl.functional.tensors import Observation
from lightning_rl.runs.folder import read_json
from lightning_rl.spaces import MASK, Spaces

INDEX = "index.json"
#: Raised whenever the same file would give another table, so that no cached one is taken for it.
REVISION = 3
#: How much of a data set is in memory at once, while it is read through.
CHUNK_BYTES = 16 * 2**20


def file_name(column: str) -> str:
    """A key may be longer than a file's name can be."""
    return column if len(column) < 100 else digest(column)


def steps_per_chunk(spaces: Spaces) -> int:
    return max(CHUNK_BYTES // (spaces.frame_bytes + 4 * spaces.action_size), 1)


class Table:
    """Steps in rows, episode after episode. Each observation is stored once, and final ones are kept aside.

    An episode's last step is a termination if `terminated` says so, and else a truncation.
    """

    def __init__(
        self, folder: Path, name: str, spaces: Spaces, env: str | None = None, lacks: Collection[str] = ()
    ) -> None:
        """`env` is the id of the environment that it was recorded in, if it says."""
        self.folder, self.name, self.spaces, self.env = folder, name, spaces, env
        #: Which of `rewards`, `terminals` and `ends` its file did not give. It holds none of those.
        self.lacks = lacks
        try:
            index = read_json(folder / INDEX)
            steps, episodes = index["steps"], index["episodes"]
            fields = spaces.fields.items()
            self.obs = {key: self._map(f"obs.{key}", kind, steps, *shape) for key, (shape, kind) in fields}
            self.finals = {
                key: self._map(f"end.{key}", kind, episodes, *shape) for key, (shape, kind) in fields
            }
            self.action = self._map("action", np.float32, steps, spaces.action_size)
            self.reward = self._map("reward", np.float32, steps)
            self.terminated = self._map("terminated", bool, steps)
            #: For each episode: the row after its last, and its place in `tasks` or −1.
            self.ends = self._map("ends", np.int64, episodes)
            self.task = self._map("task", np.int64, episodes)
        except (OSError, ValueError, KeyError) as error:
            raise ConfigError(f"The cached copy of {name} is damaged. Delete {folder}.") from error
        self.starts = np.concatenate([[0], self.ends[:-1]])
        #: The tasks' names, in order of first appearance.
        self.tasks: list[str] = index["tasks"]
        #: Changes with the content, and not with where or how it is stored.
        self.fingerprint: str = index["fingerprint"]
        self.clipped: int = index["clipped"]
        self.metrics = {"dataset/steps": steps}
        if "ends" not in lacks:
            self.metrics["dataset/episodes"] = episodes
            if "rewards" not in lacks:
                self.metrics["dataset/return"] = index["return"]

    def _map(self, name: str, dtype: np.typing.DTypeLike, *shape: int) -> np.ndarray:
        with (self.folder / file_name(name)).open("rb") as file:
            pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        if hasattr(mmap, "MADV_RANDOM"):  # Reading ahead would fill memory with rows that nobody drew.
            pages.madvise(mmap.MADV_RANDOM)
        return np.frombuffer(pages, dtype).reshape(shape)

    def __len__(self) -> int:
        return len(self.reward)

    def observation(self, rows: np.ndarray) -> Observation:
        return {name: torch.from_numpy(frames.take(rows, 0)) for name, frames in self.obs.items()}

    def gather(self, rows: np.ndarray, gamma: float, n_step: int = 1, stack: int = 1) -> Transitions:
        """The transitions from these rows. Sums of rewards and stacks of frames stay within an episode."""
        episode = np.searchsorted(self.ends, rows, "right")
        start, end = self.starts[episode], self.ends[episode]
        ahead = np.minimum(rows + np.arange(n_step)[:, None], end - 1)
        last = ahead[-1]
        rewards, terminated = torch.from_numpy(self.reward[ahead]), torch.from_numpy(self.terminated[ahead])
        reward, discount = n_step_return(rewards, terminated, torch.from_numpy(last - rows + 1), gamma)
        obs, next_obs = self.observation(rows), self.observation(np.minimum(last + 1, end - 1))
        ended = np.flatnonzero(last + 1 == end)
        for name, values in next_obs.items():
            values.numpy()[ended] = self.finals[name][episode[ended]]
        if stack > 1:
            obs = self._stack(obs, rows, start, stack)
            next_obs = self._stack(next_obs, last + 1, start, stack)
        return Transitions(obs, torch.from_numpy(self.action.take(rows, 0)), reward, discount, next_obs)

    def _stack(self, newest: Observation, rows: np.ndarray, start: np.ndarray, depth: int) -> Observation:
        earlier = self.observation(np.maximum(rows[:, None] - np.arange(depth - 1, 0, -1), start[:, None]))
        stacked = {name: torch.cat([earlier[name], frame.unsqueeze(1)], 1) for name, frame in newest.items()}
        return stacked | ({MASK: newest[MASK]} if self.spaces.masked else {})
