"""What stored files hold under another name than today's: import paths, and a default."""

import functools
import pkgutil
import sys
from types import ModuleType

from lightning_rl.config.registry import POLICIES

#: A Minari data set holds its environment's entry point, and Minari imports that itself.
ALIASES = {name: path for name, path in POLICIES.items() if name != path.replace(":", ".")} | {
    "lightning_rl.envs.bits.BitFlip": "lightning_rl.envs.builtin.bit_flip:BitFlip",
    **{
        f"lightning_rl.envs.{name.lower()}.{name}": f"lightning_rl.envs.builtin.{name.lower()}:{name}"
        for name in ("Catch", "Lock", "Point", "Reach", "Rooms")
    },
}


def _find(module: str, name: str) -> object:
    if (path := ALIASES.get(f"{module}.{name}")) is None:
        raise AttributeError(f"{module} has no {name}")
    return pkgutil.resolve_name(path)


def install() -> None:
    """Make up the modules that `ALIASES` name. They import nothing until they are asked."""
    for name in {path.rpartition(".")[0] for path in ALIASES}:
        vars(sys.modules.setdefault(name, ModuleType(name)))["__getattr__"] = functools.partial(_find, name)


def same_default(name: str, old: object, new: object) -> bool:
    """Whether an option differs only as its default does between releases, so that no user changed it."""
    return (name, old, new) == ("model.compile", False, "auto")
