"""What a Google-style docstring says."""

import inspect
from typing import Any

import docstring_parser

from tools.reference.markdown import paragraphs


class Undocumented(Exception):
    """Something public lacks the text that its entry in the reference is made of."""


def _parsed(thing: Any) -> docstring_parser.Docstring:
    # A class must speak for itself, while a method may go by the one that it overrides.
    text = thing.__doc__ if isinstance(thing, type) else inspect.getdoc(thing)
    return docstring_parser.parse(text or "", docstring_parser.DocstringStyle.GOOGLE)


def description(thing: Any) -> list[str]:
    """The paragraphs before `Args:`, in Markdown."""
    if not (text := _parsed(thing).description):
        raise Undocumented(f"{thing.__qualname__} needs a docstring.")
    return paragraphs(text)


def _section(thing: Any, kind: str) -> dict[str, str]:
    return {x.arg_name: x.description or "" for x in _parsed(thing).params if x.args[0] == kind}


def of_arguments(thing: Any) -> dict[str, str]:
    return _section(thing, "param")


def of_attributes(thing: Any) -> dict[str, str]:
    return _section(thing, "attribute")
