"""The keys of datamodules' and callbacks' states. Lightning's are class names, which a subclass changes."""

from collections.abc import Iterable, Iterator
from typing import Any

from lightning.pytorch import Callback

from lightning_rl.core.callback import RunCallback


def stored_name(part: object) -> str:
    """That of our class which it is, or derives from."""
    return next(
        kind for kind in type(part).__mro__ if kind.__module__.startswith("lightning_rl.")
    ).__qualname__


def data_key(checkpoint: dict[str, Any]) -> str | None:
    """By its content, since format 1 has it under a subclass's name."""
    found = (key for key, state in checkpoint.items() if isinstance(state, dict) and "clock" in state)
    return next(found, None)


def _renamed(callbacks: Iterable[Callback]) -> Iterator[tuple[str, str]]:
    """Lightning's key and ours for each subclass, unless it sets its own or another callback has ours."""
    callbacks = list(callbacks)
    taken = {callback.state_key for callback in callbacks}
    for callback in callbacks:
        ours = isinstance(callback, RunCallback) and callback.state_key == type(callback).__qualname__
        if ours and (name := stored_name(callback)) not in taken:
            taken.add(name)
            yield callback.state_key, name


def _move(states: dict[str, Any], old: str | None, new: str) -> None:
    if old in states and new not in states:
        states[new] = states.pop(old)


def to_stored_keys(checkpoint: dict[str, Any], data: object, callbacks: Iterable[Callback]) -> None:
    _move(checkpoint, type(data).__qualname__, stored_name(data))
    for own, stored in _renamed(callbacks):
        _move(checkpoint.get("callbacks", {}), own, stored)


def from_stored_keys(checkpoint: dict[str, Any], data: object, callbacks: Iterable[Callback]) -> None:
    _move(checkpoint, data_key(checkpoint), type(data).__qualname__)
    for own, stored in _renamed(callbacks):
        _move(checkpoint.get("callbacks", {}), stored, own)
