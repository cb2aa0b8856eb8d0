"""Import paths that stored files hold, and that lead to code which lives elsewhere."""

import importlib.util
import pkgutil
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

from lightning_rl.config.registry import POLICIES

#: A Minari data set holds its environment's entry point, and Minari imports that itself.
ALIASES = POLICIES | {
    "lightning_rl.envs.bits.BitFlip": "lightning_rl.envs.builtin.bit_flip:BitFlip",
    **{
        f"lightning_rl.envs.{name.lower()}.{name}": f"lightning_rl.envs.builtin.{name.lower()}:{name}"
        for name in ("Catch", "Lock", "Point", "Reach", "Rooms")
    },
}


class AliasImporter:
    """Makes up the modules that `ALIASES` name."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return importlib.util.spec_from_loader(name, self) if _members(name) else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """An ordinary one."""

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(
            {name: pkgutil.resolve_name(path) for name, path in _members(module.__name__).items()}
        )


def _members(module: str) -> dict[str, str]:
    return {old.rpartition(".")[2]: new for old, new in ALIASES.items() if old.rpartition(".")[0] == module}


def install() -> None:
    sys.meta_path.append(AliasImporter())
