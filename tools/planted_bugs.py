"""Check that the tests catch the bugs in `planted_bugs.toml`: `python -m tools.planted_bugs [NAME...]`.

Each is planted alone, in a copy of the tree, and its test must fail an assertion.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
#: What the tests import or read.
COPIED = ("lightning_rl", "tests", "conf", "examples", "benchmarks", "tools")
#: How pytest's report begins a failed check. A crash would only show that the bug no longer fits the code.
ASSERTIONS = ("assert ", "AssertionError", "Failed: DID NOT")


class Bug(NamedTuple):
    file: str
    old: str
    new: str
    test: str

    def planted_in(self, source: str) -> str:
        if (count := source.count(self.old)) != 1:
            raise ValueError(f"{self.file} must hold {self.old!r} once, but does {count} times.")
        return source.replace(self.old, self.new)


def read_bugs() -> dict[str, Bug]:
    table = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
    return {name: Bug(**entry) for name, entry in table.items()}


def verdict(code: int, report: Path) -> str:
    """`survived`, `caught` or `broken`, from pytest's exit status and its JUnit report."""
    if code not in (0, 1) or not report.exists():
        return "broken"
    found = ElementTree.parse(report)
    failures = [failure.get("message", "") for failure in found.iter("failure")]
    if found.find(".//error") is not None or not all(text.startswith(ASSERTIONS) for text in failures):
        return "broken"
    return "caught" if failures else "survived"


def run_tests(tree: Path, *tests: str) -> tuple[str, str]:
    """The verdict, and pytest's output."""
    (report := tree / "report.xml").unlink(missing_ok=True)
    command = [sys.executable, "-m", "pytest", "-qx", "--tb=short", f"--junitxml={report}", *tests]
    # A cached module is checked only by its source's size and second, which a planted bug may keep.
    environment = os.environ | {"PYTHONPATH": str(tree), "PYTHONDONTWRITEBYTECODE": "1"}
    done = subprocess.run(command, cwd=tree, env=environment, capture_output=True, text=True)
    return verdict(done.returncode, report), done.stdout + done.stderr


def is_caught(tree: Path, name: str, bug: Bug) -> bool:
    source = (path := tree / bug.file).read_text(encoding="utf-8")
    path.write_text(bug.planted_in(source), encoding="utf-8")
    result, output = run_tests(tree, bug.test)
    path.write_text(source, encoding="utf-8")
    print(f"{result:9}{name}", *[output] * (result == "broken"), sep="\n", flush=True)
    return result == "caught"


def main() -> None:
    bugs, parser = read_bugs(), argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="default: all")
    names = parser.parse_args().names or list(bugs)
    if unknown := [name for name in names if name not in bugs]:
        parser.error(f"no bug is named {unknown[0]}. Choose from {', '.join(bugs)}.")
    with tempfile.TemporaryDirectory() as folder:
        tree = Path(folder)
        for part in COPIED:
            shutil.copytree(ROOT / part, tree / part, ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(ROOT / "setup.cfg", tree)
        result, output = run_tests(tree, *dict.fromkeys(bugs[name].test for name in names))
        if result != "survived":
            sys.exit(f"{output}\nThe tests must pass with no bug planted.")
        missed = [name for name in names if not is_caught(tree, name, bugs[name])]
    if missed:
        sys.exit(f"Not caught: {', '.join(missed)}")


if __name__ == "__main__":
    main()
