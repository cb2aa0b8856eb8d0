"""Finding the user's code by name."""

import gc
import importlib
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from lightning_rl.errors import ConfigError, in_brief, suggest, users_frames


def allow_local_imports(folder: str | None = None) -> None:
    """Make the working directory importable, as `python run.py` does and a console script does not."""
    folder = folder or os.getcwd()
    if folder not in sys.path:
        sys.path.append(folder)


@contextmanager
def lasting_imports() -> Iterator[None]:
    """For a program's heavy imports: they make no garbage, and looking for it takes a fifth of their time."""
    first = "lightning" not in sys.modules and gc.isenabled()
    if first:
        gc.disable()
    try:
        yield
    finally:
        if first:
            gc.freeze()
            gc.enable()


@contextmanager
def without_modules(*names: str) -> Iterator[None]:
    """For a while, those that are not imported yet seem not to be installed."""
    hidden = [name for name in names if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]


def import_module(name: str) -> ModuleType:
    """Import `package.module`, or a path that ends in `.py`."""
    allow_local_imports()
    path = None
    if name.endswith(".py"):
        path = Path(name).resolve()
        if not path.is_file():
            raise ConfigError(f"There is no file {name}.")
        allow_local_imports(str(path.parent))
        name = path.stem
    try:
        module = importlib.import_module(name)
    except ModuleNotFoundError as error:
        hint = suggest(name, (file.stem for file in Path().glob("*.py"))) if error.name == name else ""
        raise ConfigError(f"Cannot import {name}: {error}.{hint}") from error
    except (Exception, SystemExit) as error:
        raise ConfigError(f"Importing {name} raised {in_brief(error)}{users_frames(error)}") from error
    found = getattr(module, "__file__", None)
    if path is not None and (found is None or Path(found).resolve() != path):
        raise ConfigError(f"Python finds another module named {name} ({found}) before {path}. Rename one.")
    return module


def import_object(path: str) -> Any:
    """The object at `package.module.name`, `package.module:name` or `file.py:name`."""
    module_name, _, name = path.rpartition(":" if ":" in path else ".")
    if not module_name:
        raise ConfigError(f"{path} is not an import path; write it as module.{path}.")
    module = import_module(module_name)
    if not hasattr(module, name):
        raise ConfigError(f"{module_name} has no {name}.{suggest(name, dir(module))}")
    return getattr(module, name)


def path_of(thing: Any) -> str:
    """The import path of a class or function."""
    return f"{thing.__module__}.{thing.__qualname__}"


def plain(value: Any) -> Any:
    """An option as data that YAML, JSON and a weights-only checkpoint can hold; code becomes its path."""
    if isinstance(value, Mapping):
        return {str(key): plain(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [plain(part) for part in value]
    if value is None or type(value) in (bool, int, float, str):
        return value
    if hasattr(value, "__qualname__"):
        return path_of(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)
