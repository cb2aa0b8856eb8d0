"""An option or argument as a row of a table: its name, its default and its meaning."""

import dataclasses
import inspect
import re
from collections.abc import Callable, Iterable, Iterator
from types import NoneType
from typing import Any, Literal, NamedTuple, get_origin

from lightning_rl.backend.lightning_cli import hint_of, typed_options
from lightning_rl.config.schema import Requires, Rule, UsedWith, members, rules
from tools import interface
from tools.reference.docstrings import Undocumented, of_arguments
from tools.reference.markdown import listed, prose, sentence, table

REQUIRED = inspect.Parameter.empty
#: A help text ends with this to say what happens when the option is not given.
DEFAULT = re.compile(r"(?:^| )Default: |(?:^|; )default: ")
#: Bounds that go without saying.
OBVIOUS = {"at least 0", "at least 1", "above 0", "a finite number"}


class Row(NamedTuple):
    """Its cells are Markdown."""

    name: str
    default: str
    meaning: str


def options_table(rows: Iterable[Row], kind: str = "Option") -> str:
    return table([kind, "Default", "Meaning"], rows)


def as_yaml(value: Any) -> str:
    """As a flag or a config file has it."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(as_yaml, value))}]"
    return str(value)


def make_row(name: str, text: str | None, default: Any, notes: str = "", python: bool = False) -> Row:
    """`notes` is Markdown. With `python`, the default is written as in Python and not as in YAML."""
    meaning, *ending = DEFAULT.split(" ".join((text or "").split()), maxsplit=1)
    if not meaning:
        raise Undocumented(f"{name} needs a meaning in its docstring or help.")
    shown = _default(name, default, "".join(ending).removesuffix("."), python)
    return Row(f"`{name}`", shown, f"{prose(sentence(meaning))} {notes}".strip())


def _default(name: str, value: Any, stated: str, python: bool) -> str:
    """The value, unless the text states what it comes to."""
    if value is None and not stated:
        raise Undocumented(f"{name} is None by default. End its text with 'Default: ' and what happens then.")
    literal = "required" if value is REQUIRED else f"`{repr(value) if python else as_yaml(value)}`"
    if value is not None and " " not in stated:
        if stated not in ("", as_yaml(value)):
            raise Undocumented(f"{name}'s text gives its default as {stated}, but it is {literal}.")
        return literal
    if python:
        return literal if stated == "none" else f"{literal}: {prose(stated)}"
    return prose(stated)


def limits(hint: Any, spell: Callable[[str], str]) -> str:
    """An annotation's choices, bounds and conditions, as sentences. `spell` gives another option's name."""
    found = list(_limits(hint, spell))
    looser = [text for text in found if text.startswith("At most")][:-1]  # An alias's, under a tighter one.
    return " ".join(text for text in found if text not in looser)


def _limits(hint: Any, spell: Callable[[str], str]) -> Iterator[str]:
    # Where a `Literal` is only one of the forms that an option takes, its text lists them all.
    closed = all(kind in (str, NoneType) or get_origin(kind) is Literal for kind in members(hint))
    for rule in rules(hint):
        if isinstance(rule, Requires):
            values = f" set to {listed(map(as_yaml, rule.values), 'or')}" if rule.values else ""
            verb = "Has an effect only with" if isinstance(rule, UsedWith) else "Needs"
            yield f"{verb} `{spell(rule.other)}`{values}."
        elif isinstance(rule, Rule) and rule.wording.startswith("one of "):
            if closed:
                yield f"One of {listed(rule.wording.removeprefix('one of ').split(', '), 'or')}."
        elif isinstance(rule, Rule) and rule.wording not in OBVIOUS:
            yield sentence(rule.wording)


def flag_rows(parser: Any, section: str, off: Iterable[str] = ()) -> dict[str, Row]:
    """The options of one of `fit`'s parsers under a prefix, by their short names.

    Those in `off` turn their section on, so on the command line they have no default.
    """
    rows = {}
    for flag, option in typed_options(parser).items():
        prefix, _, name = flag.rpartition(".")
        if prefix == section and flag != "model":
            text = " ".join((option.help or "").split())
            text = f"{DEFAULT.split(text)[0]} Default: off." if name in off else text
            default = REQUIRED if option.required else option.default
            notes = limits(hint_of(option), lambda other: f"--{section}.{other}")
            rows[name] = make_row(f"--{flag}", text, default, notes)
    return rows


def defaults(thing: Any) -> dict[str, Any]:
    """Of a class's or function's public arguments, with what a dataclass's factories make."""
    fields = dataclasses.fields(thing) if dataclasses.is_dataclass(thing) else ()
    made = {field.name: field.default_factory() for field in fields if callable(field.default_factory)}
    return {part.name: made.get(part.name, part.default) for part in interface.parameters(thing)}


def argument_rows(thing: Any, python: bool = True, prefix: str = "") -> dict[str, Row]:
    """The named arguments of a class or function. Unless `python`, as the keys of a mapping in a config."""
    texts, values, rows = of_arguments(thing), defaults(thing), {}
    for part in interface.parameters(thing):
        if part.kind not in (part.VAR_POSITIONAL, part.VAR_KEYWORD):
            name, notes = part.name, limits(part.annotation, str)
            try:
                rows[name] = make_row(prefix + name, texts.get(name), values[name], notes, python)
            except Undocumented as error:
                raise Undocumented(f"In {thing.__qualname__}, {error}") from None
    return rows
