"""Finding and reading Minari's data sets."""

import contextlib
import json
import re
import sys
from collections.abc import Iterator, Sized
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium as gym
import minari
import numpy as np
from filelock import FileLock
from minari.dataset.minari_storage import MinariStorage
from minari.storage import get_dataset_path

from lightning_rl.data.datasets.storing import NOTE, noted_spaces, pick, stored_path
from lightning_rl.data.datasets.writing import NO_MASKS, Steps, Unusable, with_mask
from lightning_rl.envs.reading import find_spaces
from lightning_rl.errors import ConfigError, notice_once, suggest
from lightning_rl.spaces import MASK, Key, Layout, Leaf, Spaces, label
from lightning_rl.spaces.layout import children

ID = re.compile(r"(\w[-\w/]*\w/)?\w[-\w]*-v\d+")
#: The entry of an episode's metadata that names its task.
TASK = "task"
#: The entry that holds its return, where that is not the sum of the rewards that wrappers left.
SCORE = "lightning_rl_score"
#: Leaves, each with where it is stored.
Paths = list[tuple[Leaf, tuple[Key, ...]]]


def download_mark(dataset_id: str) -> Path:
    """Minari downloads in place, so while this exists, the folder may be half of one."""
    return get_dataset_path() / f".{dataset_id.replace('/', '.')}.downloading"


def fetch(dataset_id: str) -> Path:
    """The folder of a data set in Minari's own store, to which it is downloaded if need be."""
    folder, unfinished = get_dataset_path(dataset_id), download_mark(dataset_id)
    if (folder / "data").exists() and not unfinished.exists():
        return folder
    with FileLock(unfinished.with_suffix(".lock")):
        if not (folder / "data").exists() or unfinished.exists():
            unfinished.touch()
            try:
                with contextlib.redirect_stdout(sys.stderr):
                    minari.download_dataset(dataset_id, force_download=folder.exists())
            except Exception as error:
                if not folder.exists():
                    unfinished.unlink()
                hint = suggest(dataset_id, minari.list_local_datasets())
                raise ConfigError(
                    f"There is no data set {dataset_id} here or in {get_dataset_path()}, and Minari could "
                    f"not download it ({str(error).rstrip('.')}).{hint}"
                ) from error
            unfinished.unlink()
    return folder


class MinariFiles:
    """A data set's folder, in any of Minari's storage formats."""

    lacks = ()

    def __init__(self, folder: Path) -> None:
        folder = folder / "data" if (folder / "data").is_dir() else folder
        if not (folder / "metadata.json").is_file():
            raise Unusable("it is a folder without Minari's data/metadata.json")
        stored = MinariStorage.read_raw_metadata(folder)
        if missing := [key for key in ("observation_space", "action_space") if key not in stored]:
            # Minari would make the environment to find it, and so import whatever the file names.
            raise Unusable(f"its metadata.json lacks {missing[0]}")
        self.files = sorted(path for path in folder.rglob("*") if path.is_file())
        self._dataset = minari.MinariDataset(folder)
        self.steps = self._dataset.total_steps
        if not self.steps:
            raise Unusable("it has no steps")
        self.env = self._dataset.env_spec.id if self._dataset.env_spec else None
        self._escaped = NOTE in stored
        if self._escaped:
            #: The spaces of the environment that it was recorded in.
            self._own = noted_spaces(stored[NOTE])
            self._mask_is_input = stored[NOTE]["mask_is_input"]
        else:
            self._own = (
                _as_written(self._dataset.observation_space, json.loads(stored["observation_space"])),
                _as_written(self._dataset.action_space, json.loads(stored["action_space"])),
            )
            # Format 1's recorder took a mask in several parts for an input.
            inside = (children(self._own[0]) or {}).get(MASK)
            ours = " by lightning_rl " in str(stored.get("description"))
            self._mask_is_input = ours and inside is not None and children(inside) is not None

    def spaces(self, wanted: Spaces | None, use_masks: bool, like: Spaces | None) -> Spaces:
        """Its own; or an environment's, if they are the same to a policy."""
        has_masks = MASK in (self._dataset[0].infos or {})
        if self._mask_is_input and use_masks and (wanted is None or wanted.heeds_masks):
            notice_once(
                f"The data set was recorded without obeying {label((MASK,))}, so that is an ordinary input."
            )
            if wanted is None:
                own = Spaces(Layout(self._own[0]), Layout(self._own[1]), has_masks, heeds_masks=False)
                return own.like(like) if like else own
            wanted = replace(wanted, masked=wanted.masked and has_masks, heeds_masks=False)
        if wanted is None:
            return find_spaces(*self._own, has_masks, use_masks, like)
        own = find_spaces(*self._own, has_masks, wanted.masked, wanted)
        if wanted.masked and not own.masked:
            raise Unusable(NO_MASKS)
        if _form(own) != _form(wanted):
            raise Unusable(f"it has {own.summary()}, but the environment has {wanted.summary()}")
        return replace(wanted, declared=own.declared)  # Its flat masks follow its own order.

    def read(self, spaces: Spaces, scratch: Path) -> Iterator[Steps]:
        notes = list(self._dataset.storage.get_episode_metadata(self._dataset.episode_indices))
        observed = self._paths(self._own[0], spaces.observation)
        taken = self._paths(self._own[1], spaces.action)
        for episode, note in zip(self._dataset.iterate_episodes(), notes, strict=True):
            if len(episode.rewards):
                yield _steps_of(episode, spaces, observed, taken, note)

    def _paths(self, own: gym.Space, layout: Layout) -> Paths:
        return [(leaf, stored_path(own, leaf.path) if self._escaped else leaf.path) for leaf in layout.leaves]


def _as_written(space: gym.Space, written: dict[str, Any]) -> gym.Space:
    """Minari writes a Dict's keys in the environment's order, and sorts them on reading."""
    if isinstance(space, gym.spaces.Dict):
        return gym.spaces.Dict([(key, _as_written(space[key], x)) for key, x in written["subspaces"].items()])
    if isinstance(space, gym.spaces.Tuple):
        return gym.spaces.Tuple(map(_as_written, space.spaces, written["subspaces"]))
    return space


def _form(spaces: Spaces) -> object:
    actions = [(leaf.signature, leaf.low.tolist(), leaf.high.tolist()) for leaf in spaces.action.leaves]
    return [leaf.signature for leaf in spaces.inputs], {x.path for x in spaces.mask_leaves}, actions


def _steps_of(
    episode: minari.EpisodeData, spaces: Spaces, observed: Paths, taken: Paths, note: dict[str, Any]
) -> Steps:
    steps = len(episode.rewards)

    def column(name: str, values: Sized, rows: int) -> np.ndarray:
        if len(values) != rows:
            raise Unusable(
                f"episode {episode.id} has {steps:,} rewards, so {name} should have {rows:,} rows, but has "
                f"{len(values):,}"
            )
        return np.asarray(values)

    def leaves(root: str, value: object, paths: Paths, rows: int) -> dict[str, np.ndarray]:
        return {leaf.name: column(label(leaf.path, root), pick(value, path), rows) for leaf, path in paths}

    obs = leaves("observations", episode.observations, observed, steps + 1)
    if spaces.masked:
        obs = with_mask(spaces, obs, steps + 1, None if spaces.mask_leaves else episode.infos[MASK])
    terminated = column("terminations", episode.terminations, steps).astype(bool).ravel()
    done = terminated | column("truncations", episode.truncations, steps).astype(bool).ravel()
    done[-1] = True
    return Steps(
        {name: part[:-1] for name, part in obs.items()},
        list(leaves("actions", episode.actions, taken, steps).values()),
        episode.rewards,
        terminated,
        done,
        {name: part[1:][done] for name, part in obs.items()},
        [None if (task := note.get(TASK)) is None else str(task)] * int(done.sum()),
        float(note[SCORE] - np.sum(episode.rewards, dtype=float)) if SCORE in note else 0.0,
    )
