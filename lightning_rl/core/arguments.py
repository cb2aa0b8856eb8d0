"""The call that made a policy, as data that a weights-only checkpoint holds, and back."""

import contextlib
import dataclasses
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from lightning_rl.imports import path_of
from lightning_rl.spaces import Spaces

#: The key of a dict that stands for something else than a dict.
KIND = "__stands_for__"
SCRIPTS = ("__main__", "__mp_main__")

Call = tuple[tuple[Any, ...], dict[str, Any]]


class _Unstorable(Exception):
    pass


def code_path(thing: Any) -> str:
    """`path_of`, but by the name that its module has for it, which for `torch.relu` is another."""
    exported = getattr(sys.modules.get(thing.__module__), thing.__name__, None) is thing
    return f"{thing.__module__}.{thing.__name__}" if exported else path_of(thing)


def importable(path: str) -> bool:
    """Whether another program could import what this one has by that name."""
    module = path.rpartition(".")[0]
    return ":" in path or (module in sys.modules and module not in SCRIPTS)


def _fields(value: Any) -> dict[str, Any] | None:
    """The arguments that make a dataclass, a named tuple or a member of an enum again."""
    if isinstance(value, Enum):
        return {"value": value.value}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}
    return value._asdict() if isinstance(value, tuple) and hasattr(value, "_asdict") else None


def _stored(value: Any) -> Any:
    if value is None or type(value) in (bool, int, float, str, bytes, torch.dtype, torch.Size):
        return value
    if type(value) in (list, tuple):
        return type(value)(map(_stored, value))
    if isinstance(value, Mapping):
        return {_stored(key): _stored(part) for key, part in value.items()}
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, np.generic):
        return _stored(value.item())
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return {KIND: "array", "value": torch.from_numpy(value.copy())}
    if isinstance(value, Spaces):
        return {KIND: "spaces"}
    if isinstance(value, Path):
        return {KIND: "path", "value": str(value)}
    if (fields := _fields(value)) is not None:
        return {KIND: "record", "class": _stored(type(value)), "fields": _stored(fields)}
    if isinstance(value, torch.device):
        return {KIND: "device"}
    named = inspect.isclass(value) or inspect.isfunction(value) or inspect.isbuiltin(value)
    if named and value.__name__.isidentifier():
        return {KIND: "code", "value": code_path(value)}
    raise _Unstorable


def store_call(kind: type, call: Call) -> dict[str, Any]:
    """By name where the signature allows, and with the defaults, which the class's author may change later.

    An argument that is not data is left out, and listed as `unsaved`.
    """
    _, *parameters = inspect.signature(kind.__init__).parameters.values()  # type: ignore[misc]
    (args, kwargs), named = call, [x.name for x in parameters if x.kind is x.POSITIONAL_OR_KEYWORD]
    if all(x.kind not in (x.POSITIONAL_ONLY, x.VAR_POSITIONAL) for x in parameters):
        # The first stays where it is, since it is the spaces under any name.
        args, kwargs = args[:1], dict(zip(named[1:], args[1:], strict=False)) | kwargs
    given = {*kwargs, *(x.name for x in parameters[: len(args)] if x.kind is not x.KEYWORD_ONLY)}
    defaults = {
        x.name: x.default
        for x in parameters
        if x.name not in given and x.default is not x.empty and x.kind is not x.POSITIONAL_ONLY
    }
    stored: dict[str, Any] = {"args": [None] * len(args), "kwargs": {}, "unsaved": []}
    for name, default in defaults.items():
        with contextlib.suppress(_Unstorable):
            if not any(code_in(value := _stored(default))):  # The class brings its own code.
                stored["kwargs"][name] = value
    for part, values in (("args", dict(enumerate(args))), ("kwargs", kwargs)):
        for key, value in values.items():
            try:
                stored[part][key] = _stored(value)
            except _Unstorable:
                stored["unsaved"].append(f"number {key + 1}" if isinstance(key, int) else key)
    return stored


class KeepsArguments:
    """Notes the outermost constructor's arguments, whatever a subclass passes on to its parent."""

    _arguments: Mapping[str, Any] = {"args": [], "kwargs": {}, "unsaved": []}

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        made = super().__new__(cls)
        if args or kwargs:  # Not a copy, which gets them with its state.
            vars(made)["_arguments"] = store_call(cls, (args, kwargs))
        return made


def with_fallback(stored: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """An author may put the plain form of an argument that is not data among the policy's `options`."""
    found = {}
    for name in options.keys() & stored["unsaved"]:
        with contextlib.suppress(_Unstorable):
            found[name] = _stored(options[name])
    unsaved = [name for name in stored["unsaved"] if name not in found]
    return {**stored} | {"kwargs": stored["kwargs"] | found, "unsaved": unsaved}


def restore(value: Any, spaces: Spaces, find: Callable[[str], Any]) -> Any:
    """Stored arguments as they were given. `find` turns a path into its class or function."""
    if type(value) in (list, tuple):
        return type(value)(restore(part, spaces, find) for part in value)
    if not isinstance(value, dict):
        return value
    match value.get(KIND):
        case "spaces":
            return spaces
        case "device":
            return torch.device("cpu")  # Where every policy is loaded.
        case "array":
            return value["value"].numpy().copy()
        case "path":
            return Path(value["value"])
        case "record":
            return restore(value["class"], spaces, find)(**restore(value["fields"], spaces, find))
        case "code":
            return find(value["value"])
    return {key: restore(part, spaces, find) for key, part in value.items()}


def code_in(value: Any) -> Iterator[str]:
    """The paths of the classes and functions among stored arguments."""
    if isinstance(value, dict) and value.get(KIND) == "code":
        yield value["value"]
    elif isinstance(value, dict | list | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            yield from code_in(part)
