"""The user's own modules, for a runner on a machine that cannot see the working folder.

Ray's `working_dir` would upload all of that folder, runs included, and would also move a runner that can see
it away from the files beside the code.
"""

import contextlib
import os
import site
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple


class LocalCode(NamedTuple):
    home: str
    #: The folders that modules are imported from, and the source files, relative to `home`.
    roots: list[str]
    files: dict[str, bytes]

    @classmethod
    def imported(cls) -> "LocalCode":
        """The `.py` files of each module or package that was imported from within the working folder."""
        home, roots, files = Path.cwd(), set[Path](), dict[str, bytes]()
        # A virtual environment, or Python itself, may lie within the working folder.
        installed = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
        for name, module in list(sys.modules.items()):
            if "." in name or name == "lightning_rl" or not (spec := getattr(module, "__spec__", None)):
                continue
            for path in map(Path, spec.submodule_search_locations or [spec.origin] * spec.has_location):
                if path.parent.is_relative_to(home) and not any(map(path.is_relative_to, installed)):
                    roots.add(path.parent)
                    sources = path.rglob("*.py") if path.is_dir() else [path] * (path.suffix == ".py")
                    files |= {x.relative_to(home).as_posix(): x.read_bytes() for x in sources if x.is_file()}
        return cls(str(home), [root.relative_to(home).as_posix() for root in roots], files)

    @contextlib.contextmanager
    def available(self) -> Iterator[None]:
        """Where the originals are missing, work in a copy."""
        if all(os.path.exists(os.path.join(self.home, name)) for name in self.files):
            yield
            return
        with tempfile.TemporaryDirectory(prefix="lightning_rl") as copy, contextlib.chdir(copy):
            for name, source in self.files.items():
                Path(name).parent.mkdir(parents=True, exist_ok=True)
                Path(name).write_bytes(source)
            sys.path += [str(Path(copy, root)) for root in self.roots]
            yield
