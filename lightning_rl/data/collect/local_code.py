"""The user's own modules, for a runner on a machine that cannot see the working folder.

Ray's `working_dir` would upload all of that folder, runs included, and would also move a runner that can see
it away from the files beside the code.
"""

import contextlib
import importlib.util
import inspect
import os
import site
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import NamedTuple


class Source(NamedTuple):
    module: str
    #: The file, and the folder that it is imported from, relative to the working folder.
    path: Path
    root: Path
    text: bytes


class LocalCode(NamedTuple):
    home: Path
    sources: list[Source]

    @classmethod
    def imported(cls) -> "LocalCode":
        """The Python modules that were imported from within the working folder."""
        home, sources = Path.cwd(), []
        # A virtual environment, or Python itself, may lie within it.
        installed = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
        for module in list(sys.modules.values()):
            spec = inspect.getattr_static(module, "__spec__", None)  # `getattr` would load a lazy one.
            if not isinstance(spec, ModuleSpec) or spec.name.partition(".")[0] == "lightning_rl":
                continue
            path = Path(os.path.normpath(spec.origin or ""))
            if (
                path.suffix == ".py"
                and path.is_relative_to(home)
                and not any(map(path.is_relative_to, installed))
            ):
                own, depth = path.relative_to(home), spec.name.count(".") + (path.name == "__init__.py")
                if depth < len(own.parents) and path.is_file():  # Else it was loaded by hand, or is gone.
                    sources.append(Source(spec.name, own, own.parents[depth], path.read_bytes()))
        return cls(home, sources)

    def _is_here(self, source: Source) -> bool:
        """On a shared file system, or in this machine's own checkout or installation."""
        if os.path.exists(self.home / source.path) or os.path.exists(source.path):
            return True
        return importlib.util.find_spec(source.module.partition(".")[0]) is not None

    @contextlib.contextmanager
    def available(self) -> Iterator[None]:
        """Where some of it is missing, work in a copy."""
        if all(map(self._is_here, self.sources)):
            yield
            return
        with tempfile.TemporaryDirectory(prefix="lightning_rl") as copy, contextlib.chdir(copy):
            for source in self.sources:
                source.path.parent.mkdir(parents=True, exist_ok=True)
                source.path.write_bytes(source.text)
            sys.path += dict.fromkeys(str(copy / source.root) for source in self.sources)
            yield
