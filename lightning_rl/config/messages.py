"""The parser's complaints, reworded: its own list every member of a union, several levels deep."""

import re
from collections.abc import Callable, Mapping, Sequence
from types import NoneType
from typing import Any, Literal, get_args, get_origin

from lightning_rl.config.schema import members
from lightning_rl.errors import ConfigError, suggest

KINDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text", NoneType: "null"}


def takes_a_class(hint: Any) -> bool:
    return any(getattr(member, "__module__", "").startswith("lightning.") for member in members(hint))


def has_parts(hint: Any) -> bool:
    """Whether a flag can name a part of such an option."""
    return takes_a_class(hint) or any((get_origin(m) or m) in (dict, Mapping, Any) for m in members(hint))


def _describe(hint: Any) -> str:
    origin = get_origin(hint) or hint
    if origin is Literal:
        return "one of " * (len(get_args(hint)) > 1) + ", ".join(map(str, get_args(hint)))
    if origin in (list, tuple, Sequence):
        return (
            "a list (as in '[64, 64]')"
            if int in (x for part in get_args(hint) for x in members(part))
            else "a list (as in '[a, b]')"
        )
    if origin in (dict, Mapping):
        return "a mapping (as in '{a: 1}')"
    return KINDS.get(origin) or f"a {getattr(origin, '__name__', origin)}"


def fits(hint: object, value: object) -> bool:
    """Whether a value from YAML is of a kind that the annotation allows."""
    kinds = {Literal: str, Sequence: list, Mapping: dict}
    return any(type(value) is kinds.get(origin := get_origin(part) or part, origin) for part in members(hint))


def wrong_type(name: str, hint: Any, value: Any) -> ConfigError:
    kinds = " or ".join(_describe(part) for part in members(hint) if get_origin(part) is not Callable)
    choices = [str(x) for member in members(hint) if get_origin(member) is Literal for x in get_args(member)]
    shown = "null" if value is None else str(value) or "empty"
    advice = suggest(shown, choices)
    if str in members(hint) and isinstance(value, int | float):
        advice = """ To mean text, quote it: '007' in a file, and "'007'" in a flag."""
    return ConfigError(f"--{name} must be {kinds}, but is {shown[:200]}.{advice}")


def reword(message: str, hints: Mapping[str, Any], given: Mapping[str, Any]) -> ConfigError:
    """`hints` and `given` hold each option's type and value under its flag's name."""
    name = ".".join(key for key in re.findall(r'Parser key "([^"]+)"', message) if key != "config")
    if name in hints and name in given and not takes_a_class(hints[name]):
        return wrong_type(name, hints[name], given[name])
    causes = re.findall(r"^ *(?:- )?((?:Expected|Problem|Option|Key) .*)", message, re.MULTILINE)
    useful = [cause for cause in causes if not re.match("Expected a (path|<class 'NoneType)", cause)]
    text = useful[0] if useful else " ".join(message.split())
    return ConfigError(f"--{name}: {text[:400]}" if name else text)
