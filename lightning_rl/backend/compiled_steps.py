"""Which compiled graph belongs to an update's function."""

import contextlib
import functools
from collections.abc import Callable, Hashable
from types import FunctionType, MethodType
from typing import Any

from lightning_rl.backend.compilation import Compiled, say_eager

Step = Callable[..., Any]
#: The most functions with one body. More means that a value which they close over keeps changing.
MAX_VERSIONS = 4


class CompiledSteps:
    """Goes by a function's code and the objects that it holds, so that a lambda may be made at each call."""

    def __init__(self) -> None:
        #: By body, then by identity; None once a body runs eagerly. The list keeps ids from being reused.
        self._bodies: dict[Hashable, dict[Hashable, tuple[Compiled, list[Any]]] | None] = {}
        self._methods: dict[Step, Step] = {}

    def __call__(self, step: Step) -> Step:
        if type(step) is not MethodType:
            return self._find(step)
        if step not in self._methods:
            self._methods[step] = self._find(step)
        return self._methods[step]

    def _find(self, step: Step) -> Step:
        body, held = _body(step), list[Any]()
        if (versions := self._bodies.setdefault(body, {})) is None:
            return step
        if (key := _identity(step, held)) not in versions:
            if len(versions) >= MAX_VERSIONS:
                say_eager("the update", "it closes over a value that keeps changing; pass that to `learn`")
                self._bodies[body] = None
                return step
            versions[key] = Compiled(step, "the update"), held
        return versions[key][0]


def _body(step: Any) -> Any:
    while isinstance(step, functools.partial):
        step = step.func
    return getattr(step, "__code__", type(step))


def _identity(value: Any, held: list[Any]) -> Any:
    if value is None or isinstance(value, int | float | str):
        return type(value), value
    if any(value is other for other in held):  # A function may refer to itself.
        return next(place for place, other in enumerate(held) if value is other)
    held.append(value)
    if isinstance(value, MethodType):
        held.append(value.__self__)
        return value.__func__, id(value.__self__)
    if isinstance(value, functools.partial):
        parts = [value.func, *value.args, *(part for pair in value.keywords.items() for part in pair)]
    elif isinstance(value, FunctionType):
        parts = [value.__code__, *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # Not assigned yet.
                parts.append(cell.cell_contents)
    elif type(value) is tuple:
        parts = list(value)
    else:
        return "object", id(value)
    return tuple(_identity(part, held) for part in parts)
