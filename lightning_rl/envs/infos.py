"""The numbers in an environment's `info` that are logged."""

import functools
import math
import numbers
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from lightning_rl.envs.positions import POSITION, coordinates
from lightning_rl.envs.reading import END_REASON, LOG_PREFIX, Arrays

SUCCESS = f"{LOG_PREFIX}lightning_rl.success"
#: The prefix of numbers that are carried to `Rollout.carried`, in the order of their names, and not logged.
CARRIED = f"{LOG_PREFIX}lightning_rl.carried."
#: With several agents: the prefix of what a step adds to the mean return of one policy's agents.
RETURN_OF = f"{LOG_PREFIX}lightning_rl.return_of."
#: Gymnasium-Robotics and Stable-Baselines3 use the first; Meta-World, ManiSkill and TorchRL the second.
SUCCESS_KEYS = ("is_success", "success")
#: What a vector environment adds about the step before a reset.
FINAL = ("final_obs", "final_observation", "final_info")
MAX_DEPTH = 8

Patterns = tuple[str, ...]


@functools.lru_cache(4096)
def matches(name: str, patterns: Patterns) -> bool:
    """Nested keys are joined by `/`, or in a pattern by a dot too. A dict's name covers its entries."""
    names = name, name.replace("/", ".")
    return any(fnmatchcase(x, form) for x in names for y in patterns for form in (y, f"{y}[/.]*"))


def chosen(
    info: Mapping[Any, Any], patterns: Patterns, path: tuple[str, ...] = ()
) -> Iterator[tuple[str, Any, Any]]:
    """The entries that the patterns name: each one's column, the mapping that holds it, and its key there."""
    for key, value in info.items():
        name = "/".join(inner := (*path, str(key)))
        if key in FINAL or (str(key).startswith("_") and str(key)[1:] in info):
            continue  # A vector environment's own, and its marks of who gave a value.
        if isinstance(value, Mapping):
            yield from chosen(value, patterns, inner) if len(path) < MAX_DEPTH else ()
        elif matches(name, patterns) and (path or not name.startswith(LOG_PREFIX)):
            yield LOG_PREFIX + name.removeprefix(LOG_PREFIX), info, key


def _number(value: Any) -> float | None:
    """Also from an array or tensor of one element."""
    if not isinstance(value, numbers.Real) and math.prod(getattr(value, "shape", (0,))) == 1:
        value = value.item()
    return float(value) if isinstance(value, numbers.Real) else None


def keep_reports(info: Mapping[Any, Any], kept: dict[str, Any], patterns: Patterns = ()) -> None:
    """Add one frame's to those of its step. Batching all of `info` is slow, and fails when its types vary."""
    found = [(column, holder[key]) for column, holder, key in chosen(info, patterns)] if patterns else []
    for key, value in info.items():
        if key == END_REASON and value is not None:
            kept[key] = str(value)
        elif key == POSITION:
            kept.update(coordinates(value))
        elif key in SUCCESS_KEYS:
            if (number := _number(info.get(SUCCESS_KEYS[0], value))) is not None:
                kept[SUCCESS] = number
        elif isinstance(key, str) and key.startswith(LOG_PREFIX):
            found.append((key, value))
    for column, value in found:
        if (number := _number(value)) is not None:
            kept[column] = kept.get(column, 0.0) + number


def batch_reports(
    info: Mapping[Any, Any], count: int, patterns: Patterns = ()
) -> tuple[Arrays, dict[int, str]]:
    """A column of each number, with NaN for the copies that gave none; and the copies' own end reasons."""
    logs, reasons = {}, {}
    found = list(chosen(info, patterns)) if patterns else []
    found += [(SUCCESS, info, key) for key in SUCCESS_KEYS if key in info][:1]
    for key, values in info.items():
        if key == END_REASON:
            given = np.flatnonzero(info.get(f"_{key}", np.ones(count)))
            reasons = {int(index): str(values[index]) for index in given if values[index]}
        elif key == POSITION:
            for name, column in coordinates(values, (count,)).items():
                logs[name] = np.where(info.get(f"_{key}", True), column, np.nan)
        elif isinstance(key, str) and key.startswith(LOG_PREFIX):
            found.append((key, info, key))
    for name, holder, key in found:
        if (numbers := _column(holder[key], count)) is not None:
            logs[name] = np.where(holder.get(f"_{key}", True), numbers, np.nan)
    return logs, reasons


def with_final(logs: Arrays, final: Arrays, ended: np.ndarray) -> Arrays:
    """For the copies that ended, `final_info`'s numbers. What stands beside it comes from their reset."""
    return {key: np.where(ended, final.get(key, np.nan), logs.get(key, np.nan)) for key in logs | final}


def join_reports(each: Sequence[Mapping[str, Any]]) -> tuple[Arrays, dict[int, str]]:
    """What `keep_reports` kept of each copy, as `batch_reports` would give it."""
    logs, reasons = dict[str, np.ndarray](), {}
    for index, kept in enumerate(each):
        for key, value in kept.items():
            if key == END_REASON:
                reasons[index] = value
            else:
                logs.setdefault(key, np.full(len(each), np.nan))[index] = value
    return logs, reasons


def _column(values: Any, count: int) -> np.ndarray | None:
    if isinstance(values, Sequence) or getattr(values, "dtype", None) == np.dtype(object):
        values = np.array([np.nan if (number := _number(x)) is None else number for x in values])
    shape = getattr(values, "shape", ())
    if (
        shape[:1] != (count,)
        or math.prod(shape) != count
        or (array := np.asarray(values)).dtype.kind not in "biuf"
    ):
        return None
    return array.reshape(count).astype(float)
