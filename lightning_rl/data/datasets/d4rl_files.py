"""Reading a file of steps, in any form, as if it had one row per step under D4RL's keys."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from lightning_rl.data.datasets.array_files import open_arrays
from lightning_rl.data.datasets.axes import find_axes, key_of
from lightning_rl.data.datasets.columns import OPTION, Columns, role_of
from lightning_rl.data.datasets.contents import Contents, Rows
from lightning_rl.data.datasets.guessing import guess_space
from lightning_rl.data.datasets.ordering import Order, Ordering
from lightning_rl.data.datasets.table import steps_per_chunk
from lightning_rl.data.datasets.table_files import read_table
from lightning_rl.data.datasets.writing import Steps, Unusable, with_mask
from lightning_rl.envs.reading import find_spaces
from lightning_rl.errors import notices, suggest
from lightning_rl.spaces import Leaf, Spaces

TABLE = re.compile(r".*\.([ct]sv(\.gz)?|parquet|pq)", re.IGNORECASE)


class D4RLFile:
    """Episodes end where the file says so, and wherever `next_observations` is not what follows."""

    env = None

    def __init__(self, path: Path, columns: Columns, wanted: Spaces | None) -> None:
        self.files, self._columns = [path], columns
        self._table = read_table(path, columns) if TABLE.fullmatch(path.name) else None
        with self._contents() as contents:
            if self._table and columns.axes not in (None, ["steps"]):
                raise Unusable(f"a table has a row for each step, so {OPTION}.axes does not apply")
            self._axes = columns.axes or find_axes(contents, wanted)
            ordering = Ordering(contents, columns, self._axes)
        self._roles = set(map(role_of, contents.arrays))
        self._order, self._tasks, self.lacks = ordering.order, ordering.tasks, ordering.lacks
        self.steps, self._marks_cuts = len(self._order.rows), ordering.marks_cuts
        for remark in contents.remarks:
            notices.warning(f"{path} {remark}.")

    @contextmanager
    def _contents(self, scratch: Path | None = None) -> Iterator[Contents]:
        path = self.files[0]
        with nullcontext(self._table) if self._table else open_arrays(path, self._columns, scratch) as found:
            yield found

    def _rows(self, contents: Contents) -> dict[str, Rows]:
        wanted = ("observations", "next_observations", "actions", "rewards")
        return {key: Rows(x, self._axes) for key, x in contents.arrays.items() if role_of(key) in wanted}

    def spaces(self, wanted: Spaces | None, use_masks: bool, like: Spaces | None) -> Spaces:
        """An environment's, which reading checks; or else what the arrays suggest."""
        if wanted is not None:
            return wanted
        with self._contents() as contents:
            arrays, acted = self._rows(contents), np.sort(self._order.rows)
            observation, action = (guess_space(arrays, key, acted) for key in ("observations", "actions"))
        spaces = find_spaces(observation, action, False, use_masks, like)
        if spaces.continuous:
            notices.warning(
                f"{self.files[0]} holds no action bounds, so they are taken to be {action}. For a policy "
                "that will go on learning in an environment, name that with --data.env."
            )
        return spaces

    def read(self, spaces: Spaces, scratch: Path) -> Iterator[Steps]:
        if not (self.lacks or self._marks_cuts):
            notices.warning(
                f"{self.files[0]} has neither timeouts nor next_observations, so an episode that a time "
                "limit ended is read as running on into the next."
            )
        self._jumps = 0
        with self._contents(scratch) as contents:
            arrays, size = self._rows(contents), steps_per_chunk(spaces)
            order, left_out = self._with_successors(arrays)
            for start in range(0, len(order.rows), size):
                # A row more, since how a step ends depends on the next.
                chunk = self._chunk(arrays, spaces, order[start : start + size + 1], size)
                yield chunk if start else chunk._replace(**left_out)
        if self._jumps > self.steps / 2:
            notices.warning(
                f"In {self.files[0]}, most rows' next_observations are not the next row, so they are read as "
                "episodes of one step. Returns, n-step sums, frame stacks and held-out episodes need the "
                f"rows of each episode in order, and together unless {OPTION}.episodes tells them apart."
            )

    def _with_successors(self, arrays: dict[str, Rows]) -> tuple[Order, dict[str, Any]]:
        """The steps to learn from, and what the returns must count of the others."""
        order = self._order
        unknown = order.following < 0
        # What follows a termination is never used, and cloning uses no successor at all.
        blind = unknown & ~order.terminated & (not self.lacks and "next_observations" not in self._roles)
        following = np.where(unknown, order.seen, order.following)
        # A truncated episode's last step has no successor, so the episode ends a step sooner.
        done = order.done | np.append(blind[1:], False)
        with np.errstate(over="ignore"):
            rewards = np.asarray(arrays["rewards"][order.rows[blind]] if blind.any() else [], np.float32)
        if not np.isfinite(rewards).all():
            raise Unusable("the reward of an episode's last step is not finite")
        left_out = {
            "other_reward": float(rewards.sum(dtype=float)),
            "skipped_episodes": int((blind & np.roll(order.done, 1)).sum()),
        }
        return replace(order, following=following, done=done)[~blind], left_out

    def _chunk(self, arrays: dict[str, Rows], spaces: Spaces, wider: Order, size: int) -> Steps:
        def column(root: str, leaf: Leaf, rows: np.ndarray) -> np.ndarray:
            if (key := key_of(root, leaf.path)) not in arrays:
                raise Unusable(
                    f"it lacks {key}, which the spaces call for.{suggest(key, arrays)}".rstrip(".")
                )
            flat = self._table and arrays[key].shape == (math.prod(leaf.shape),)
            return arrays[key][rows].reshape(len(rows), *leaf.shape) if flat else arrays[key][rows]

        def observations(root: str, rows: np.ndarray) -> dict[str, np.ndarray]:
            obs = {leaf.name: column(root, leaf, rows) for leaf in spaces.observation.leaves}
            return with_mask(spaces, obs, len(rows)) if spaces.masked else obs

        own, obs = wider[:size], observations("observations", wider.seen)
        done = own.done.copy()
        if "next_observations" in self._roles:
            following = observations("next_observations", own.rows)
            for name, part in obs.items():
                if following[name].shape[1:] != part.shape[1:]:
                    raise Unusable("observations and next_observations have different shapes")
                # The two arrays may have been saved with different precisions.
                kind = np.float16 if np.float16 in (part.dtype, following[name].dtype) else np.float32
                with np.errstate(over="ignore"):  # A value too large is refused later, with its place.
                    moved = following[name][: len(part) - 1].astype(kind) != part[1:].astype(kind)
                done[: len(moved)] |= moved.any(tuple(range(1, part.ndim)))
            self._jumps += int(done.sum() - own.done.sum())
        else:
            following = observations("observations", own.following)
        ends = own.rows[done]
        return Steps(
            {name: part[:size] for name, part in obs.items()},
            [column("actions", leaf, own.rows) for leaf in spaces.action.leaves],
            arrays["rewards"][own.rows] if "rewards" in arrays else np.zeros(len(done)),
            own.terminated,
            done,
            {name: part[done] for name, part in following.items()},
            [None] * len(ends) if self._tasks is None else _names(self._tasks[ends]),
        )


def _names(values: np.ndarray) -> list[str]:
    return [x.decode() if isinstance(x, bytes) else str(x) for x in values.tolist()]
