"""Checking a data set as it is read through, and writing it as a `Table`."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import torch

from lightning_rl.data.datasets.table import INDEX, file_name
from lightning_rl.envs.reading import EnvironmentFault, forbidden, mask_within, read_mask
from lightning_rl.errors import ConfigError
from lightning_rl.networks.actions import ActionMap
from lightning_rl.runs.folder import write_json
from lightning_rl.spaces import MASK, Leaf, Spaces, label

# Rounding can leave an action on its bound just beyond it.
TOLERANCE = 1e-4
NO_MASKS = "it lacks the environment's action masks. Pass --data.action_masks false"


class Unusable(ConfigError):
    """What is wrong with a data set. Whoever opened it adds its name."""


class Steps(NamedTuple):
    """Successive steps, as a file holds them. An episode may go on in the next `Steps`."""

    #: By the names of `Spaces.fields`.
    obs: dict[str, np.ndarray]
    #: By the leaves of the action space.
    action: Sequence[np.ndarray]
    reward: np.ndarray
    terminated: np.ndarray
    #: Where an episode ends, for any reason.
    done: np.ndarray
    #: These two have a row for each such end.
    finals: dict[str, np.ndarray]
    tasks: Sequence[str | None]
    #: What the returns count besides `reward`, such as that of steps left out for want of a successor.
    other_reward: float = 0.0
    #: The episodes that had only such a step.
    skipped_episodes: int = 0


def with_mask(
    spaces: Spaces, parts: dict[str, np.ndarray], rows: int, beside: object = None
) -> dict[str, np.ndarray]:
    """An observation's leaves as `Spaces.fields`, by training's own reader of masks."""
    if beside is None and not spaces.mask_leaves:
        raise Unusable(NO_MASKS)
    try:
        mask = mask_within(spaces, parts, (rows,)) if beside is None else read_mask(spaces, beside, (rows,))
    except EnvironmentFault as error:
        raise Unusable(str(error)) from None
    return {leaf.name: parts[leaf.name] for leaf in spaces.inputs} | {MASK: mask}


def write_table(folder: Path, spaces: Spaces, chunks: Iterable[Steps]) -> None:
    with ExitStack() as files:
        writer = _Writer(folder, spaces, files)
        for chunk in chunks:
            writer.add(chunk)
    if not writer.steps:
        raise Unusable("it has no steps")
    write_json(folder / INDEX, writer.index())


class _Writer:
    def __init__(self, folder: Path, spaces: Spaces, files: ExitStack) -> None:
        self.folder, self.spaces, self.action_map = folder, spaces, ActionMap(spaces)
        self._closing, self._files = files, dict[str, IO[bytes]]()
        self._hashes: dict[str, Any] = defaultdict(hashlib.sha256)
        self._places: dict[str, int] = {}
        self.steps = self.episodes = self.clipped = self.skipped_episodes = self._episode_start = 0
        self.total_reward = 0.0

    def index(self) -> dict[str, Any]:
        content = b"".join(self._hashes[name].digest() for name in sorted(self._hashes))
        return {
            "steps": self.steps,
            "episodes": self.episodes,
            "clipped": self.clipped,
            "return": self.total_reward / (self.episodes + self.skipped_episodes),
            "tasks": list(self._places),
            "fingerprint": hashlib.sha256(content).hexdigest(),
        }

    def add(self, chunk: Steps) -> None:
        rows, self._ends = np.arange(len(chunk.done)), np.flatnonzero(chunk.done)
        reward = self._numbers("the reward", chunk.reward, (), np.dtype(np.float32), rows)
        columns = {"reward": reward, "terminated": chunk.terminated, "ends": self.steps + self._ends + 1}
        for prefix, obs, where in (("obs", chunk.obs, rows), ("end", chunk.finals, self._ends)):
            what = "observation" if prefix == "obs" else "next observation"
            for leaf in self.spaces.inputs:
                columns[f"{prefix}.{leaf.name}"] = self._leaf(what, leaf, obs[leaf.name], where)
            if self.spaces.masked:
                columns[f"{prefix}.{MASK}"] = self._numbers(MASK, obs[MASK], *self.spaces.fields[MASK], where)
        columns["action"] = self._actions(chunk, rows)
        places = [-1 if x is None else self._places.setdefault(x, len(self._places)) for x in chunk.tasks]
        columns["task"] = np.array(places, np.int64)
        for name, values in columns.items():
            if name not in self._files:
                self._files[name] = self._closing.enter_context((self.folder / file_name(name)).open("wb"))
            self._files[name].write(content := values.tobytes())
            self._hashes[name].update(content)
        self._episode_start = int(columns["ends"][-1]) if len(self._ends) else self._episode_start
        self.steps, self.episodes = self.steps + len(rows), self.episodes + len(self._ends)
        self.total_reward += float(reward.sum(dtype=float)) + chunk.other_reward
        self.skipped_episodes += chunk.skipped_episodes

    def _actions(self, chunk: Steps, rows: np.ndarray) -> np.ndarray:
        leaves = self.spaces.action.leaves
        parts = [self._leaf("action", x, part, rows) for x, part in zip(leaves, chunk.action, strict=True)]
        flat = self.action_map.invert([torch.from_numpy(part) for part in parts])
        numbers = flat[:, : self.spaces.continuous]
        clipped = numbers.clamp(*self.action_map.limits())
        self.clipped += int(((numbers - clipped).abs() > TOLERANCE).any(-1).sum())
        numbers.copy_(clipped)
        if self.spaces.masked:
            chosen = flat[:, self.spaces.continuous :].long().numpy()
            allowed = ~forbidden(self.spaces, chunk.obs[MASK], flat.numpy())
            why = "its mask forbids it. To learn from it anyway, pass --data.action_masks false"
            self._require(allowed, chosen, rows, "the action", why)
        return flat.numpy()

    def _leaf(self, root: str, leaf: Leaf, values: np.ndarray, rows: np.ndarray) -> np.ndarray:
        what = f"the {label(leaf.path, root)}"
        stored = self._numbers(what, values, leaf.shape, leaf.stored_dtype, rows)
        if leaf.kind == "discrete":
            within = (leaf.low <= stored) & (stored <= leaf.high)
            self._require(within, stored, rows, what, f"its space has {leaf.low} to {leaf.high}")
        return stored

    def _numbers(
        self, what: str, values: np.ndarray, shape: tuple[int, ...], dtype: np.dtype, rows: np.ndarray
    ) -> np.ndarray:
        values = np.asarray(values)
        if values.dtype.kind not in "biuf":
            raise Unusable(f"{what} holds {values.dtype.name}, not numbers")
        # A lone number is often stored as a column, or the reverse.
        if values.shape[1:] != shape and not {values.shape[1:], shape} <= {(), (1,)}:
            raise Unusable(f"{what} has shape {values.shape[1:]}, and should have {shape}")
        with np.errstate(all="ignore"):
            stored = values.astype(dtype)
        if dtype.kind == "f":
            self._require(np.isfinite(stored), values, rows, what, "it must be a finite float32")
        elif values.dtype != dtype:
            self._require(stored == values, values, rows, what, f"its space holds {dtype.name}")
        return stored.reshape(len(stored), *shape)

    def _require(self, fine: np.ndarray, values: np.ndarray, rows: np.ndarray, what: str, why: str) -> None:
        if fine.all():
            return
        place = np.unravel_index(fine.argmin(), fine.shape)
        row = int(rows[place[0]])
        before = self._ends[self._ends < row]
        step = row - before[-1] - 1 if len(before) else self.steps + row - self._episode_start
        where = f"episode {self.episodes + len(before):,}, step {step:,}"
        raise Unusable(f"{what} is {values[place]} in {where}, but {why}")
