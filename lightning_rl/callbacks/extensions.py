"""The user's own extensions, by their class paths or as objects."""

import inspect
from collections.abc import Sequence
from typing import Any

from lightning_rl.config.layers import class_section
from lightning_rl.config.schema import defaults_of
from lightning_rl.core.callback import RunCallback
from lightning_rl.core.extension import Extension
from lightning_rl.core.run import Run
from lightning_rl.errors import ConfigError
from lightning_rl.imports import import_object, path_of, plain


def extension_class(path: str) -> type[Extension]:
    if not (isinstance(found := import_object(path), type) and issubclass(found, Extension)):
        raise ConfigError(f"{path} is not a subclass of lightning_rl.Extension.")
    return found


def _make(entry: Any) -> Extension:
    if isinstance(entry, Extension):
        return entry
    section = class_section("extensions", entry)
    return extension_class(section.get("class_path", "An entry with no class_path"))(**section["init_args"])


def _describe(extension: Extension) -> dict[str, Any]:
    kind, (args, kwargs) = type(extension), extension.made_with
    names = list(inspect.signature(kind.__init__).parameters)[1:]
    given = defaults_of(kind) | dict(zip(names, args, strict=False)) | kwargs
    return {"class_path": path_of(kind), "init_args": plain(given)}


class Extensions(RunCallback):
    """Puts each in the algorithm's `extensions` under its class's name, with a number if that repeats."""

    def __init__(self, extensions: Sequence[Any]) -> None:
        self.extensions: dict[str, Extension] = {}
        for place, extension in enumerate(map(_make, extensions), 1):
            name = type(extension).__name__
            self.extensions[f"{name}_{place}" if name in self.extensions else name] = extension
        self.described = {"extensions": list(map(_describe, self.extensions.values()))}

    def join(self, run: Run) -> None:
        run.algorithm.extensions.update(self.extensions)
