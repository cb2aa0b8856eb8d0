"""Reading `.npz` and HDF5 files that hold one row per step, under D4RL's keys."""

import math
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TypeAlias

import h5py
import numpy as np
from gymnasium import spaces as gym_spaces

from lightning_rl.data.datasets.table import steps_per_chunk
from lightning_rl.data.datasets.writing import Steps, Unusable, with_mask
from lightning_rl.envs.reading import find_spaces
from lightning_rl.errors import notices, suggest
from lightning_rl.spaces import Key, Spaces

REQUIRED = ("observations", "actions", "rewards", "terminals")
OPTIONAL = ("next_observations", "timeouts", "tasks")
ROWS_AT_ONCE = 2**16


def _key(root: str, path: tuple[Key, ...]) -> str:
    """The parts of a Dict or Tuple are under keys such as `observations/image` and `observations/0`."""
    return "/".join(map(str, (root, *path)))


class _Packed:
    """An array in an `.npz`. numpy would load it whole, so it is unpacked to a file when first read."""

    def __init__(self, archive: zipfile.ZipFile, member: str, scratch: Path | None, stack: ExitStack) -> None:
        self._archive, self._member, self._scratch, self._stack = archive, member, scratch, stack
        self._mapped: np.ndarray | None = None
        formats = np.lib.format
        with archive.open(member) as file:
            old = formats.read_magic(file) == (1, 0)
            header = formats.read_array_header_1_0(file) if old else formats.read_array_header_2_0(file)
            self.shape, self._fortran, self.dtype = header
            self._offset = file.tell()

    def __getitem__(self, rows: slice) -> np.ndarray:
        if self._mapped is None:
            copy = self._stack.enter_context(tempfile.TemporaryFile(dir=self._scratch))  # noqa: SIM115
            with self._archive.open(self._member) as file:
                shutil.copyfileobj(file, copy)
            copy.flush()
            self._mapped = np.memmap(copy, self.dtype, "r", self._offset, self.shape, "CF"[self._fortran])  # type: ignore[call-overload]
        return np.asarray(self._mapped[rows])


Array: TypeAlias = h5py.Dataset | _Packed


class D4RLFile:
    """Episodes end at `terminals` and `timeouts`, and wherever `next_observations` is not what follows."""

    env = None

    def __init__(self, path: Path) -> None:
        self.files = [path]
        with self._open() as arrays:
            self._roots = {key.partition("/")[0] for key in arrays}
            self.steps = self._check(arrays)

    @contextmanager
    def _open(self, scratch: Path | None = None) -> Iterator[dict[str, Array]]:
        path, found = self.files[0], dict[str, Array]()
        with ExitStack() as stack:
            if h5py.is_hdf5(path):
                stack.enter_context(h5py.File(path, "r")).visititems(found.__setitem__)
            elif zipfile.is_zipfile(path):
                archive = stack.enter_context(zipfile.ZipFile(path))
                members = [name for name in archive.namelist() if name.endswith(".npy")]
                found = {name[:-4]: _Packed(archive, name, scratch, stack) for name in members}
            else:
                raise Unusable("it is neither a whole .npz file nor an HDF5 file")
            yield {key: array for key, array in found.items() if not isinstance(array, h5py.Group)}

    def _check(self, arrays: dict[str, Array]) -> int:
        if "episode_0" in self._roots:
            raise Unusable("it is a part of a Minari data set. Name the folder that holds it")
        if missing := [key for key in REQUIRED if key not in self._roots]:
            raise Unusable(
                f"it lacks {', '.join(missing)}. It has {', '.join(sorted(self._roots)) or 'no arrays'}"
            )
        used = {key: part for key, part in arrays.items() if key.partition("/")[0] in REQUIRED + OPTIONAL}
        for key, part in used.items():
            if key == "tasks" and math.prod(part.shape[1:]) != 1:
                raise Unusable(f"tasks must hold one value for each step, but has shape {part.shape}")
            if key == "tasks" and isinstance(part, h5py.Dataset) and h5py.check_string_dtype(part.dtype):
                continue
            if part.dtype.kind not in ("biuUS" if key == "tasks" else "biuf"):
                raise Unusable(f"{key} holds {part.dtype.name}, not {'whole ' * (key == 'tasks')}numbers")
        lengths = {key: part.shape[0] if part.shape else 0 for key, part in used.items()}
        if len(set(lengths.values())) > 1:
            shown = ", ".join(f"{key} {rows:,}" for key, rows in lengths.items())
            raise Unusable(f"its arrays must have a row for each step, but their lengths differ: {shown}")
        if not (steps := max(lengths.values())):
            raise Unusable("it has no steps")
        return steps

    def spaces(self, wanted: Spaces | None, use_masks: bool, like: Spaces | None) -> Spaces:
        """An environment's, which reading checks; or else what the arrays suggest."""
        if wanted is not None:
            return wanted
        with self._open() as arrays:
            observation, action = (self._guess(arrays, key) for key in ("observations", "actions"))
        spaces = find_spaces(observation, action, False, use_masks, like)
        if spaces.continuous:
            notices.warning(
                f"{self.files[0]} holds no action bounds, so they are taken to be {action}. For a policy "
                "that will go on learning in an environment, name that with --data.env."
            )
        return spaces

    def _guess(self, arrays: dict[str, Array], key: str) -> gym_spaces.Space:
        if key not in arrays:
            parts = {name[len(key) + 1 :].partition("/")[0] for name in arrays if name.startswith(f"{key}/")}
            return gym_spaces.Dict({part: self._guess(arrays, f"{key}/{part}") for part in sorted(parts)})
        array, acting = arrays[key], key.startswith("actions")
        shape, whole = array.shape[1:], array.dtype.kind != "f"
        if whole and (acting or not shape):
            seen = [array, *([arrays[f"next_{key}"]] if f"next_{key}" in arrays else [])]
            chunks = (part[span].astype(np.int64) for part in seen for span in self._spans(ROWS_AT_ONCE))
            ends = np.array([(chunk.min(0), chunk.max(0)) for chunk in chunks])
            # From 0 unless some are below it, since the first choices may never have been taken.
            start = ends.min((0, 1)).clip(max=0)
            counts = (ends.max((0, 1)) - start + 1).clip(min=2)
            if counts.size > 1:
                return gym_spaces.MultiDiscrete(counts, start=start)
            return gym_spaces.Discrete(counts.item(), start=start.item())
        if acting:
            bound = np.maximum(self._largest(array), 1).astype(np.float32).reshape(shape or (1,))
            return gym_spaces.Box(-bound, bound)
        if array.dtype == np.uint8:
            return gym_spaces.Box(0, 255, shape, np.uint8)
        return gym_spaces.Box(-np.inf, np.inf, shape)

    def _largest(self, array: Array) -> np.ndarray:
        # Values that are not finite are reported later, with their place.
        parts = (np.abs(array[span].astype(np.float32)) for span in self._spans(ROWS_AT_ONCE))
        return np.max([np.nan_to_num(part, posinf=0).max(0) for part in parts], 0)

    def _spans(self, size: int) -> Iterator[slice]:
        return (slice(start, min(start + size, self.steps)) for start in range(0, self.steps, size))

    def read(self, spaces: Spaces, scratch: Path) -> Iterator[Steps]:
        if not self._roots & {"timeouts", "next_observations"}:
            notices.warning(
                f"{self.files[0]} has neither timeouts nor next_observations, so an episode that a time "
                "limit ended is read as running on into the next."
            )
        self._jumps, self._between_episodes = 0, True
        with self._open(scratch) as arrays:
            for span in self._spans(steps_per_chunk(spaces)):
                yield self._chunk(arrays, spaces, span)
        if self._jumps > self.steps / 2:
            notices.warning(
                f"In {self.files[0]}, most rows' next_observations are not the next row, so they are read as "
                "episodes of one step. Returns, n-step sums, frame stacks and held-out episodes need the "
                "rows of each episode together and in order."
            )

    def _chunk(self, arrays: dict[str, Array], spaces: Spaces, span: slice) -> Steps:
        # Two rows more: how the last step ends depends on the next, and how that ends on the one after.
        size, wider = span.stop - span.start, slice(span.start, span.stop + 2)

        def column(key: str) -> np.ndarray:
            if key not in arrays:
                raise Unusable(
                    f"it lacks {key}, which the spaces call for.{suggest(key, arrays)}".rstrip(".")
                )
            return np.asarray(arrays[key][wider])

        def observations(root: str) -> dict[str, np.ndarray]:
            obs = {leaf.name: column(_key(root, leaf.path)) for leaf in spaces.observation.leaves}
            return with_mask(spaces, obs, len(next(iter(obs.values())))) if spaces.masked else obs

        obs, terminated = observations("observations"), _flags("terminals", column("terminals"))
        done = terminated | (_flags("timeouts", column("timeouts")) if "timeouts" in arrays else False)
        done[self.steps - span.start - 1 :] = True
        tasks = _names(column("tasks")) if "tasks" in arrays else np.full(len(done), None)
        done[:-1] |= tasks[:-1] != tasks[1:]
        kept, rewards = np.arange(len(done)) < size, column("rewards")
        skipped, skipped_episodes = np.zeros_like(kept), 0
        if "next_observations" in self._roots:
            following, marked = observations("next_observations"), int(done[:size].sum())
            for name, part in obs.items():
                if following[name].shape != part.shape:
                    raise Unusable("observations and next_observations have different shapes")
                # The two arrays may have been saved with different precisions.
                kind = np.float16 if np.float16 in (part.dtype, following[name].dtype) else np.float32
                with np.errstate(over="ignore"):  # A value too large is refused later, with its place.
                    moved = following[name][:-1].astype(kind) != part[1:].astype(kind)
                done[:-1] |= moved.any(tuple(range(1, part.ndim)))
            self._jumps += int(done[:size].sum()) - marked
        else:
            # A truncated episode's last step has no successor, so the episode ends a step sooner. What
            # follows a termination is never used.
            blind = done & ~terminated
            successor = np.minimum(np.arange(len(done)) + ~done, len(done) - 1)
            following = {name: part[successor] for name, part in obs.items()}
            skipped = kept & blind
            skipped_episodes = int((skipped & np.append(self._between_episodes, done[:-1])).sum())
            self._between_episodes = done[size - 1]
            done[:-1] |= blind[1:]
            kept &= ~blind
            if not np.isfinite(rewards[skipped]).all():
                raise Unusable("the reward of an episode's last step is not finite")
        return Steps(
            {name: part[kept] for name, part in obs.items()},
            [column(_key("actions", leaf.path))[kept] for leaf in spaces.action.leaves],
            rewards[kept],
            terminated[kept],
            done[kept],
            {name: part[kept & done] for name, part in following.items()},
            tasks[kept & done].tolist(),
            float(rewards[skipped].sum(dtype=float)),
            skipped_episodes,
        )


def _names(values: np.ndarray) -> np.ndarray:
    return np.array([x.decode() if isinstance(x, bytes) else str(x) for x in values.ravel().tolist()])


def _flags(key: str, values: np.ndarray) -> np.ndarray:
    if values.size != len(values) or not np.isin(values, (0, 1)).all():
        raise Unusable(f"{key} must hold one 0 or 1 for each step")
    return values.ravel().astype(bool)
