"""Errors whose message is written for the user: the CLI prints them without a traceback."""

import difflib
import functools
import inspect
import logging
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

notices = logging.getLogger("lightning_rl")


class LightningRLError(Exception):
    """Base of every error that this package raises on purpose."""


class ConfigError(LightningRLError, ValueError):
    """An option, a file or a pairing of parts that cannot work."""


class CheckpointError(LightningRLError):
    """A checkpoint or run folder that cannot be read or written."""


class TrainingError(LightningRLError):
    """A fault in a running environment or learner."""


class RunnerLost(TrainingError):
    """Runners kept dying or hanging. The learner is between rounds, so the run can be saved."""


@functools.cache
def notice_once(message: str) -> None:
    """For what every copy of an environment would say. Each run begins with `notice_once.cache_clear()`."""
    notices.warning(message)


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that names the closest of `known`, with a leading space; empty if none is close."""
    by_lower = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word.lower(), by_lower, n=1, cutoff=0.6)
    return f" Did you mean {by_lower[close[0]]}?" if close else ""


def missing_extra(what: str, extra: str) -> ConfigError:
    """Names the packages themselves, since a user who installed a wheel has no project folder."""
    from importlib import metadata

    try:
        listed = [line.partition(";") for line in metadata.requires("lightning_rl") or ()]
    except metadata.PackageNotFoundError:
        listed = []
    packages = [package.strip() for package, _, marker in listed if f'"{extra}"' in marker]
    wanted = " ".join(f'"{package}"' for package in packages or [f".[{extra}]"])
    return ConfigError(f'{what} needs the "{extra}" extra. Run: pip install {wanted}')


def idle(owner: type, section: str, reason: str, **options: object) -> None:
    """Name the options that were changed to no effect. Only a notice, as a grid may cross both cases."""
    parameters = inspect.signature(owner).parameters
    for name, value in options.items():
        if value != parameters[name].default:
            notices.warning(f"--{section}.{name} has no effect {reason}.")


@contextmanager
def as_section(usual: str, here: str) -> Iterator[None]:
    """For a part whose options are given under another heading than its messages name."""
    try:
        yield
    except ConfigError as error:
        raise ConfigError(str(error).replace(f"--{usual}.", f"--{here}.")) from None


def at_least(low: float, section: str, **options: float | None) -> None:
    """Refuse options that are below `low`. As in the other range checks, None means unset and passes."""
    for name, value in options.items():
        _require(value is None or low <= value < math.inf, section, name, value, f"at least {low}")


def positive(section: str, **options: float | None) -> None:
    for name, value in options.items():
        _require(value is None or 0 < value < math.inf, section, name, value, "above 0")


def between(low: float, high: float, section: str, **options: float | None) -> None:
    for name, value in options.items():
        _require(value is None or low <= value <= high, section, name, value, f"between {low} and {high}")


def one_of(choices: Iterable[str], section: str, **options: str) -> None:
    for name, value in options.items():
        _require(value in choices, section, name, value, f"one of {', '.join(choices)}")


def _require(holds: bool, section: str, name: str, value: object, rule: str) -> None:
    if not holds:
        option = f"{section}.{name}" if section else name
        raise ConfigError(f"--{option} must be {rule}, but is {value}.")
