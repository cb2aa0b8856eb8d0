"""What a runner on another machine is sent of the user's code."""

import importlib
import os
import shutil
import sys
from pathlib import Path

import pytest

from lightning_rl.data.collect.local_code import LocalCode

FILES = {
    "home/robots/__init__.py": "",
    "home/robots/arm/joints.py": "COUNT = 7",
    "home/robots/unused.py": "",
    "home/scripts/my_task.py": "from robots.arm.joints import COUNT",
    "outside/shared_tool.py": "",
}


def forget():
    for name in ("robots", "robots.arm", "robots.arm.joints", "my_task", "shared_tool"):
        sys.modules.pop(name, None)
    importlib.invalidate_caches()


@pytest.fixture
def code(tmp_path, monkeypatch):
    for name, text in FILES.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    monkeypatch.setattr(sys, "path", list(sys.path))
    with monkeypatch.context() as learner:
        learner.chdir(home := tmp_path / "home")
        learner.setattr(sys, "path", [*sys.path, *(str(home / x) for x in ("", "scripts", "../outside"))])
        for name in ("my_task", "shared_tool"):
            importlib.import_module(name)
        found = LocalCode.imported()
    forget()
    yield found
    forget()


def test_only_what_was_imported_from_the_working_folder_is_sent(code):
    sent = {source.path.as_posix() for source in code.sources}
    assert sent == {"robots/__init__.py", "robots/arm/joints.py", "scripts/my_task.py"}


def test_a_machine_without_the_folder_imports_the_copy(code):
    shutil.rmtree(code.home)
    with code.available():
        assert importlib.import_module("my_task").COUNT == 7
        copy = Path("scripts/my_task.py").resolve(strict=True)  # As `--data.env FILE:NAME` needs.
    assert not copy.exists()


@pytest.mark.parametrize("own_checkout", [False, True])
def test_a_machine_that_has_the_code_stays_beside_its_files(code, own_checkout):
    if own_checkout:
        os.chdir(code.home.rename("checkout"))
    before = Path.cwd(), list(sys.path)
    with code.available():
        assert (Path.cwd(), sys.path) == before
