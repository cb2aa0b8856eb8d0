"""What `pip install` gives, away from the checkout."""

import ast
import os
import re
import shutil
import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path

import pytest

from tests.support.helpers import ROOT


def canonical(requirement):
    return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    source, site = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
    for name in ("lightning_rl", "conf"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        wheel.extractall(site)
    return site


def files(folder):
    return {path.relative_to(folder) for path in folder.rglob("*.*") if path.suffix != ".pyc"}


def test_the_wheel_holds_every_module_and_preset(installed):
    presets = {Path("conf", path) for path in files(ROOT / "conf")}
    assert files(installed / "lightning_rl") == files(ROOT / "lightning_rl") | presets


def test_whatever_the_package_imports_is_a_dependency(installed):
    (wheel,) = metadata.distributions(path=[str(installed)])
    declared = {canonical(line) for line in wheel.requires if not re.search('"(dev|bench)"', line)}
    imported = set()
    for path in installed.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [node.module] if isinstance(node, ast.ImportFrom) else [x.name for x in node.names]
                imported |= {name.partition(".")[0] for name in names}
    owners, foreign = metadata.packages_distributions(), imported - sys.stdlib_module_names - {"lightning_rl"}
    assert {name for name in foreign if not declared & set(map(canonical, owners.get(name, [name])))} == set()


def test_the_installed_command_finds_its_presets_from_any_folder(installed):
    (wheel,) = metadata.distributions(path=[str(installed)])
    (script,) = wheel.entry_points.select(group="console_scripts", name="lightning-rl")
    program = f"import {script.module} as cli; print(cli.__file__); cli.{script.attr}()"
    result = subprocess.run(
        [sys.executable, "-c", program, "presets", "sac/pendulum"],
        env=os.environ | {"PYTHONPATH": str(installed)},
        capture_output=True,
        text=True,
    )
    assert result.stdout.startswith(str(installed)) and "Pendulum-v1" in result.stdout
