"""Sorting a file's rows into episodes, and finding each step's successor. It reads only flags and labels."""

from dataclasses import dataclass, replace

import numpy as np

from lightning_rl.data.datasets.axes import extra_observations, ragged
from lightning_rl.data.datasets.columns import FLAGS, OPTION, Columns, role_of
from lightning_rl.data.datasets.contents import Contents, Rows
from lightning_rl.data.datasets.writing import Unusable

ENDS = (*FLAGS, "episode_ends", "episodes", "next_observations")


@dataclass
class Order:
    """Each array has an entry for each step, episode after episode."""

    #: Its row in the file; and among the observations, its own and its successor's, or −1 if that is unknown.
    rows: np.ndarray
    seen: np.ndarray
    following: np.ndarray
    terminated: np.ndarray
    done: np.ndarray

    def __getitem__(self, index: np.ndarray | slice) -> "Order":
        return Order(*(part[index] for part in vars(self).values()))


class Ordering:
    """The steps of a file. A stream is the rows that share a copy and an episode's id, in order of time."""

    def __init__(self, contents: Contents, columns: Columns, axes: list[str]) -> None:
        self._contents, self._columns, self._axes = contents, columns, axes
        self._roles = set(map(role_of, contents.arrays))
        acted = next(key for key in contents.arrays if role_of(key) == "actions")
        self._size, self._copies = (rows := Rows(contents.arrays[acted], axes)).size, rows.copies
        #: Whether anything in it marks ends other than terminations.
        self.marks_cuts = "episodes" in axes or bool(self._roles.intersection(ENDS) - {"terminals"})
        self._marks = self._episode_ends()
        extra = extra_observations(
            contents, axes, ["episode_ends", *filter(self._is_per_episode, self._roles)]
        )
        if not self._size:
            raise Unusable("it has no steps")
        self._resets = columns.autoreset == "next_step"
        if self._resets and (counters := sorted(self._roles & {"episodes", "steps"})):
            raise Unusable(
                f"{OPTION}.autoreset follows each copy through its ends, and a reset's row may count for "
                f"either episode. Pass {OPTION}.{counters[0]} null"
            )
        self.tasks = self._whole("tasks") if "tasks" in self._roles else None
        order, last = self._streams()
        #: Which of `rewards`, `terminals` and `ends` it does not give.
        self.lacks = self._lacks()
        order = self._without_closing_rows(self._with_successors(order, last, extra), last)
        if self.tasks is not None:
            self._end_at_changes(order, _codes(self.tasks))
        # Copies stay one after another. A log's episodes go by their first rows.
        self.order = order if len(axes) > 1 else _by_first_row(order)

    def _lacks(self) -> list[str]:
        endless = self._columns.denies("terminals")
        given = {
            "rewards": "rewards" in self._roles,
            "terminals": endless or self._roles & {"terminals", "dones"},
            "ends": endless or self.marks_cuts or "terminals" in self._roles,
        }
        return [name for name, known in given.items() if not known]

    def _name(self, role: str) -> str:
        return ", ".join(self._contents.names[role])

    def _episode_ends(self) -> np.ndarray | None:
        """The row after each episode's last, where the file lists those."""
        if "episode_ends" not in self._roles:
            return None
        marks = self._contents.arrays["episode_ends"][0][...].ravel()
        rising = (np.diff(marks, prepend=0) > 0).all() and (marks % 1 == 0).all()
        if len(self._axes) > 1 or not rising or (marks > self._size).any():
            raise Unusable(
                f"{self._name('episode_ends')} must hold the row after each episode's last, in rising order. "
                f"If it holds flags, name it with {OPTION}.dones"
            )
        return np.union1d(marks, self._size).astype(np.int64)

    def _is_per_episode(self, role: str) -> bool:
        known = self._marks is not None and role in FLAGS
        return known and self._contents.arrays[role][0].shape == np.shape(self._marks)  # type: ignore[arg-type]

    def _whole(self, role: str) -> np.ndarray:
        return Rows(self._contents.arrays[role], self._axes).whole()

    def _flags(self, role: str) -> np.ndarray:
        flags = np.zeros(self._size, bool)
        if role in self._roles:
            if not np.isin(values := self._whole(role), (0, 1)).all():
                raise Unusable(f"{self._name(role)} must hold one 0 or 1 for each step")
            flags[self._marks - 1 if self._marks is not None and self._is_per_episode(role) else ...] = values
        return flags

    def _streams(self) -> tuple[Order, np.ndarray]:
        """With the ends that the file marks; and a flag for each stream's last row."""
        labels = [part for role in ("episodes", "copies") for part in self._contents.arrays.get(role, ())]
        keys = [
            *(_codes(Rows([x], self._axes).whole()) for x in labels),
            np.arange(self._size) % self._copies,
        ]
        rows = np.lexsort(keys)
        last = np.append(np.logical_or.reduce([np.diff(key[rows]) != 0 for key in keys]), True)
        restarts = np.zeros_like(last)
        if "steps" in self._roles:
            rows, restarts = self._by_time(rows, keys, last)
            self.marks_cuts |= bool(restarts.any())
        terminals, timeouts, dones, starts = (self._flags(role)[rows] for role in FLAGS)
        done = terminals | timeouts | dones | restarts | np.append(starts[1:], False) & ~last
        if self._marks is not None:
            done |= np.isin(rows + 1, self._marks)
        if "terminals" not in self._roles and not self._columns.denies("terminals"):
            terminals = dones & ~timeouts
            if dones.any() and "timeouts" not in self._roles and "rewards" in self._roles:
                self._contents.remarks.append(
                    f"does not say where {self._name('dones')} means a time limit, so all are read as "
                    f"terminations. If no episode terminates, pass {OPTION}.terminals null"
                )
        return Order(rows, rows, np.append(rows[1:], -1), terminals, done), last

    def _by_time(
        self, rows: np.ndarray, keys: list[np.ndarray], last: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Sorted by step; or if a stream repeats steps, as they are, with a flag where the count restarts."""
        steps = self._whole("steps")
        timed = np.lexsort([steps, *keys])
        if steps.min() == steps.max() or ((steps[timed][1:] != steps[timed][:-1]) | last[:-1]).all():
            return timed, np.zeros_like(last)
        steps = steps[rows]
        back = (steps[1:] <= steps[:-1]) & ~last[:-1]
        if (wrong := back & (steps[1:] != steps.min())).any():
            before, row = map(self._contents.place, rows[wrong.argmax() :][:2])
            raise Unusable(
                f"{self._name('steps')} does not rise from {before} to {row}, though they seem to be of one "
                f"episode. Remove a repeated row, name all that tells episodes apart with {OPTION}.episodes, "
                f"or pass {OPTION}.steps null"
            )
        return rows, np.append(back, False)

    def _with_successors(self, order: Order, last: np.ndarray, extra: int) -> Order:
        ended = order.done | last
        if not extra:
            return replace(order, following=np.where(ended, -1, order.following))
        in_place = ((np.diff(order.rows) == self._copies) | ended[:-1]).all()
        if in_place and extra == 1:
            # After an end comes the next episode's first observation, unless there is no next episode.
            whole = self._resets or "episodes" in self._axes or ended.sum() == self._copies
            unknown = (order.done | last & (order.rows < self._size - self._copies)) & (not whole)
            return replace(order, following=np.where(unknown, -1, order.rows + self._copies))
        if in_place and self._copies == 1 and extra == ended.sum():
            seen = order.rows + np.searchsorted(np.sort(order.rows[ended]), order.rows)
            return replace(order, seen=seen, following=seen + 1)
        raise ragged(self._contents, self._axes)

    def _without_closing_rows(self, order: Order, last: np.ndarray) -> Order:
        """Those hold an episode's last observation and no step, or else are padding."""
        first = np.roll(last, 1)
        after_end = np.roll(order.done, 1) & ~first
        closing = after_end & self._resets
        if self._contents.closing is not None:
            closing |= (bare := self._contents.closing[order.rows])
            if (stray := bare & (first | np.roll(bare, 1) | ~(last | order.done | after_end))).any():
                name = next(
                    names[0] for key, names in self._contents.names.items() if role_of(key) == "actions"
                )
                raise Unusable(
                    f"{self._contents.place(order.rows[stray.argmax()])} of the column {name} is empty, as "
                    "only the row of an episode's last observation may be"
                )
        before = np.flatnonzero(closing) - 1
        order.following[before] = order.seen[before + 1]
        order.terminated[before] |= order.terminated[before + 1]
        if "episodes" in self._axes:
            closing = (np.cumsum(after_end.reshape(self._copies, -1), 1) > 0).ravel()
        elif self._columns.autoreset is None and "rewards" in self._roles and not closing.any():
            self._remark_on_resets(order.rows, after_end)
        return replace(order, done=order.done | last | np.roll(closing, -1))[~closing]

    def _end_at_changes(self, order: Order, tasks: np.ndarray) -> None:
        changes = np.append(np.diff(tasks[order.rows]) != 0, False) & ~order.done
        order.done[changes], order.following[changes] = True, -1
        if changes.any() and "episodes" in self._roles:
            row = self._contents.place(order.rows[changes.argmax() + 1])
            self._contents.remarks.append(
                f"has another {self._name('tasks')} in {row} than a step earlier, so the episode is cut there"
            )

    def _remark_on_resets(self, rows: np.ndarray, after_end: np.ndarray) -> None:
        if after_end.sum() < 3 or (self._copies == 1 and "copies" not in self._roles):
            return
        paid = self._whole("rewards")[rows] != 0
        if not paid[after_end].any() and paid[~after_end].mean() > 0.5:
            self._contents.remarks.append(
                "has no reward in any row after an end. If those rows are resets, as in Gymnasium's "
                f"vector environments, pass {OPTION}.autoreset next_step"
            )


def _codes(labels: np.ndarray) -> np.ndarray:
    return np.unique(labels, return_inverse=True)[1]


def _by_first_row(order: Order) -> Order:
    starts = np.flatnonzero(np.roll(order.done, 1))
    firsts = np.repeat(np.minimum.reduceat(order.rows, starts), np.diff(starts, append=len(order.rows)))
    return order[np.argsort(firsts, kind="stable")]
