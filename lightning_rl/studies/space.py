"""A search space, as written in YAML."""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lightning_rl.config.scalars import as_count
from lightning_rl.errors import ConfigError, suggest
from lightning_rl.studies.configs import show, within

if TYPE_CHECKING:
    from optuna import Trial

RANGE_KEYS = ("low", "high", "log", "step")
FORMS = "a list of choices, or a range such as {low: 1e-4, high: 1e-2, log: true}"


@dataclass
class Choice:
    values: list[Any]

    @property
    def extremes(self) -> list[Any]:
        return self.values

    def describe(self) -> list[Any]:
        return self.values

    def suggest(self, trial: "Trial", name: str) -> Any:
        # As text, since Optuna cannot store a list, and takes 1 and true for the same choice.
        return json.loads(trial.suggest_categorical(name, [json.dumps(value) for value in self.values]))


@dataclass
class Range:
    """Whole numbers if `low`, `high` and `step` all are."""

    low: float
    high: float
    log: bool = False
    step: float | None = None

    @property
    def extremes(self) -> list[float]:
        return [self.low, self.high]

    def describe(self) -> dict[str, float]:
        """As in YAML. Keys that are off are left out, so a later release may add some."""
        return {key: value for key, value in vars(self).items() if value is not None and value is not False}

    def suggest(self, trial: "Trial", name: str) -> float:
        step = self.step or 1
        if isinstance(self.low, int) and isinstance(self.high, int) and isinstance(step, int):
            return trial.suggest_int(name, self.low, self.high, log=self.log, step=step)
        value = trial.suggest_float(name, self.low, self.high, log=self.log, step=self.step)
        return float(f"{value:.12g}")  # Steps of 0.1 reach 0.30000000000000004.


Space = dict[str, Choice | Range]


def read_space(content: Mapping[str, Any], source: str) -> Space:
    """Options, dotted or nested as in a config, each with its choices or range."""
    space: Space = {}
    for name, entry in _leaves(content):
        try:
            if name in space:
                raise ConfigError("is given twice.")
            if within(name, ("seed", "run_dir", "config", "mlflow")):
                raise ConfigError("cannot be searched.")
            space[name] = _dimension(entry)
        except ConfigError as error:
            raise ConfigError(f"In {source}, {name} {error}") from None
    if not space:
        raise ConfigError(f"{source} names no option. Give each one {FORMS}.")
    return space


def _leaves(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, entry in section.items():
        name = f"{prefix}{key}".removeprefix("--").replace(".init_args", "")
        if isinstance(entry, dict) and any(isinstance(part, dict | list) for part in entry.values()):
            yield from _leaves(entry, f"{name}.")
        else:
            yield name, entry


def _dimension(entry: object) -> Choice | Range:
    if isinstance(entry, list) and entry:
        try:
            texts = [json.dumps(value) for value in entry]
        except TypeError:
            raise ConfigError("has a choice that is not a number, text, a list or a mapping.") from None
        if len(set(texts)) < len(texts):
            raise ConfigError("lists a choice twice.")
        return Choice(entry)
    if not isinstance(entry, dict):
        raise ConfigError(f"must be {FORMS}, but is {'empty' if entry in (None, []) else entry}.")
    entry = {key: as_count(x) if isinstance(x, str) else x for key, x in entry.items()}
    for key, value in entry.items():
        if key not in RANGE_KEYS:
            hint = suggest(str(key), RANGE_KEYS) or f" Give it {FORMS}."
            raise ConfigError(f"has the unknown key {key}.{hint}")
        if key == "log" and not isinstance(value, bool):
            raise ConfigError(f"needs true or false for log, but has {value}.")
        if key != "log" and not (type(value) in (int, float) and math.isfinite(value)):
            raise ConfigError(f"needs a number for {key}, but has {value}.")
    if not {"low", "high"} <= entry.keys():
        raise ConfigError("needs both low and high.")
    span = Range(**entry)
    if span.low >= span.high:
        raise ConfigError(f"needs low below high, but has {show(span.low)} and {show(span.high)}.")
    if span.log and span.low <= 0:
        raise ConfigError("needs low above 0 for a log scale.")
    if span.step is not None and span.log:
        raise ConfigError("cannot have both step and log.")
    if span.step is not None and not 0 < span.step <= span.high - span.low:
        raise ConfigError("needs a step that is above 0 and fits between low and high.")
    return span
