"""Errors whose message is written for the user: the CLI prints them without a traceback."""

import difflib
import functools
import logging
import re
import traceback
from collections.abc import Iterable
from pathlib import Path

notices = logging.getLogger("lightning_rl")
PACKAGE = Path(__file__).parent
#: Frames that only hand a call on to the user's code.
PASSING_THROUGH = re.compile(r"importlib|(gymnasium/envs/registration|torchrl/envs/common)\.py$")
MAX_FRAMES = 10


class LightningRLError(Exception):
    """The base class of every error that this package raises on purpose."""


class ConfigError(LightningRLError, ValueError):
    """Raised for an option, a file or a combination of parts that cannot work. It is a `ValueError` too."""


class TooLarge(ConfigError):
    """A run that would not fit in memory."""


class CheckpointError(LightningRLError):
    """Raised when a checkpoint or run folder cannot be read or written."""


class TrainingError(LightningRLError):
    """Raised when an environment or the learner fails during a run."""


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


def one_agent_only(what: str) -> ConfigError:
    return ConfigError(f"{what} cannot be combined with several agents.")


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


def users_frames(error: BaseException) -> str:
    """The part of a traceback that lies beneath our own calls, to end a message with. It may be empty."""
    frames = traceback.extract_tb(error.__traceback__)
    own = max((at for at, x in enumerate(frames, 1) if PACKAGE in Path(x.filename).parents), default=0)
    theirs = [x for x in frames[own:] if not PASSING_THROUGH.search(Path(x.filename).as_posix())]
    if not theirs and error.__context__ is not None:  # `gymnasium.make` raises a TypeError anew.
        return users_frames(error.__context__)
    return "".join(["\n", *traceback.format_list(theirs[-MAX_FRAMES:])]).rstrip()


def in_brief(error: BaseException) -> str:
    """Its kind and its message, which a bare `assert` lacks."""
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def show_score(score: float) -> str:
    """With more places where it is small, so that a sparse task's first successes show."""
    return f"{score:,.{1 if abs(score) >= 10 else 2}f}"
