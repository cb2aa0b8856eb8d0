"""An option is declared once, as an argument: its annotation has its type and rules, the docstring its help.

`check_options` holds values to those rules, from Python and the command line alike, and words the messages.
"""

import contextlib
import functools
import inspect
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from lightning_rl.errors import ConfigError, notices


@dataclass(frozen=True, repr=False)
class Rule:
    """What a value must be. It holds for each member of a list or mapping, and None passes as unset."""

    wording: str
    holds: Callable[[Any], bool]

    def __repr__(self) -> str:
        return self.wording


def at_least(low: float) -> Rule:
    return Rule(f"at least {low}", lambda value: low <= value < math.inf)


def at_most(high: int) -> Rule:
    return Rule(f"at most {high:,}", lambda value: value <= high)


def between(low: float, high: float) -> Rule:
    return Rule(f"between {low} and {high}", lambda value: low <= value <= high)


def one_of(choices: Collection[str]) -> Rule:
    return Rule(f"one of {', '.join(choices)}", lambda value: value in choices)


ABOVE_ZERO = Rule("above 0", lambda value: 0 < value < math.inf)

#: Limits on what costs time, processes or Python objects. Tensors go by the run's estimate of its memory.
MAX_PROCESSES, MAX_REPEATS, MAX_ROWS = 1024, 100_000, 2**20

Count = Annotated[int, at_least(1)]
#: How often something is done over: episodes of an evaluation, passes over a batch, layers.
Repeats = Annotated[Count, at_most(MAX_REPEATS)]
Whole = Annotated[int, at_least(0)]
Positive = Annotated[float, ABOVE_ZERO]
NonNegative = Annotated[float, at_least(0)]
Proportion = Annotated[float, between(0, 1)]
Finite = Annotated[float, Rule("a finite number", math.isfinite)]


class Requires:
    """Changing the option is an error unless `other` has one of `values`; with none, unless it is set."""

    def __init__(self, other: str, *values: str | bool) -> None:
        self.other, self.values = other, values

    def met(self, value: object, default: object) -> bool:
        if self.values:
            return value in self.values
        return value is not None and (default is None or bool(value))

    def condition(self, section: str) -> str:
        return f"{flag(section, self.other)} {' or '.join(str(x).lower() for x in self.values)}".strip()

    def __repr__(self) -> str:
        return f"with {self.condition('').removeprefix('--')}"


class UsedWith(Requires):
    """The same, but only a notice, since a grid may cross both cases."""


def flag(section: str, name: str) -> str:
    return f"--{section}.{name}" if section else f"--{name}"


@functools.cache
def options_of(owner: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(owner).parameters


def defaults_of(kind: type) -> dict[str, Any]:
    """A class's options and their defaults. Its `**kwargs` are those of its parent or `forwards_to`."""
    options = options_of(kind).values()
    own = {x.name: x.default for x in options if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)}
    parent: Any = getattr(kind, "forwards_to", kind.__base__)
    if parent is not object and any(option.kind is option.VAR_KEYWORD for option in options):
        own |= {name: default for name, default in defaults_of(parent).items() if name not in own}
    return own


def rules(hint: object) -> Iterator[object]:
    """Those anywhere in an annotation. A `Literal` is one too."""
    if get_origin(hint) is Literal:
        yield one_of(get_args(hint))
    elif isinstance(hint, Rule | Requires):
        yield hint
    else:
        yield from (rule for part in get_args(hint) for rule in rules(part))


def members(hint: Any) -> tuple[Any, ...]:
    """The types that an annotation allows, without their rules."""
    if get_origin(hint) is Annotated:
        return members(get_args(hint)[0])
    if get_origin(hint) in (Union, UnionType):
        return tuple(member for part in get_args(hint) for member in members(part))
    return (hint,)


def _values(value: Any) -> Iterator[Any]:
    if isinstance(value, Collection) and not isinstance(value, str) and getattr(value, "shape", None) != ():
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _values(part)
    elif value is not None:
        yield value


def broken_rule(hint: object, value: object) -> str | None:
    """As the end of a sentence about the option."""
    if value is None and get_origin(members(hint)[0]) is Literal and NoneType not in members(hint):
        return f"must be {next(rules(hint))}, but is None"
    if bool in members(hint) and not isinstance(value, str):
        return None
    for rule, part in itertools.product(rules(hint), _values(value)):
        with contextlib.suppress(TypeError):  # Such as text for a number.
            if not isinstance(rule, Rule) or rule.holds(part):
                continue
        return f"must be {rule}, but is {part}"
    return None


def check_options(owner: Callable[..., Any], section: str, given: Mapping[str, Any]) -> None:
    """Hold a class's or function's arguments, usually its `locals()`, to their annotations."""
    options = {name: option for name, option in options_of(owner).items() if name in given}
    for name, option in options.items():
        check_option(flag(section, name)[2:], option.annotation, given[name])
    for name, option in options.items():
        for rule in rules(option.annotation):
            if not isinstance(rule, Requires) or rule.met(given[rule.other], options[rule.other].default):
                continue
            if isinstance(rule, UsedWith):
                note_unused(owner, section, f"without {rule.condition(section)}", **{name: given[name]})
            elif given[name] not in (option.default, None):
                raise ConfigError(f"{flag(section, name)} needs {rule.condition(section)}.")


def whole_numbers(owner: Callable[..., Any], section: str, given: Mapping[str, Any]) -> dict[str, int]:
    """The optional counts that are set, as integers. From Python they are often written as `1e4`."""
    whole = {}
    for name, value in given.items():
        if value is not None and members(options_of(owner)[name].annotation) == (int, type(None)):
            check_option(
                flag(section, name)[2:], Rule("a whole number", lambda x: float(x).is_integer()), value
            )
            whole[name] = int(value)
    return whole


def note_unused(owner: Callable[..., Any], section: str, reason: str, **given: object) -> None:
    """Name the options that were changed to no effect."""
    for name, value in given.items():
        if value != options_of(owner)[name].default:
            notices.warning(f"{flag(section, name)} has no effect {reason}.")


@contextmanager
def as_section(usual: str, here: str) -> Iterator[None]:
    """For a part whose options are given under another heading than its messages name."""
    try:
        yield
    except ConfigError as error:
        raise ConfigError(str(error).replace(f"--{usual}.", f"--{here}.")) from None


def check_option(name: str, hint: object, value: object) -> None:
    """For one whose flag is not its argument's name, or whose rule depends on another part."""
    if broken := broken_rule(hint, value):
        raise ConfigError(f"--{name} {broken}.")
