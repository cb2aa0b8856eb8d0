"""The rules of docs/reference/architecture.md that import-linter cannot hold."""

import ast
import functools
import graphlib
import re

import pytest

from tests.support.helpers import ROOT

PACKAGE = ROOT / "lightning_rl"
TREES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_bytes()
    )
    for path in PACKAGE.rglob("*.py")
}
BACKEND = {name for name in TREES if name.startswith("lightning_rl.backend")}
#: Named tuples' methods and `os._exit` are documented.
DOCUMENTED = {"_replace", "_asdict", "_fields", "_exit"}


def running_imports(node):
    """Those inside functions too, but not those that only a type checker sees."""
    if isinstance(node, ast.ImportFrom):
        yield from (x if (x := f"{node.module}.{name.name}") in TREES else node.module for name in node.names)
    elif isinstance(node, ast.Import):
        yield from (name.name for name in node.names)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from running_imports(child)


def test_no_module_imports_itself_in_a_circle():
    graph = {name: set(running_imports(tree)) & TREES.keys() for name, tree in TREES.items()}
    assert "lightning_rl.core.lifecycle" in graph["lightning_rl.core.algorithm"]
    graphlib.TopologicalSorter(graph).prepare()


def is_private(name):
    return name.startswith("_") and not name.startswith("__") and name not in ("_", *DOCUMENTED)


def foreign_private_names(tree):
    """A private name that is reached through anything but `self`, or that no file of ours gives `self`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            yield from filter(is_private, [*node.module.split("."), *(name.name for name in node.names)])
        elif isinstance(node, ast.Attribute) and is_private(node.attr):
            own = re.fullmatch(r"self|cls|super\(\)|_[A-Z]\w*", ast.unparse(node.value))
            if not (own and node.attr in OURS):
                yield node.attr


OURS = {
    name
    for tree in TREES.values()
    for node in ast.walk(tree)
    for name in (
        [node.name]
        if isinstance(node, ast.FunctionDef)
        else [getattr(node, "attr", None) or getattr(node, "id", None)]
        if isinstance(getattr(node, "ctx", None), ast.Store)
        else []
    )
}


def test_other_libraries_private_names_are_used_only_in_the_backend():
    found = {name: set(foreign_private_names(tree)) for name, tree in TREES.items()}
    assert {name: used for name, used in found.items() if used and name not in BACKEND} == {}
    listed = set(re.findall(r"\b_\w+", (ROOT / "tests/unit/test_backend.py").read_text(encoding="utf-8")))
    assert "_fused_adam_" in found["lightning_rl.backend.kernels"]
    assert set().union(*found.values()) - listed == set(), "Each needs a test that fails when it goes."


@pytest.mark.parametrize(
    ("pattern", "places"),
    [
        (r"trainer\)?\.callbacks", {"core.trainer", "cli.fit"}),
        (r"trainer\)?\.datamodule", {"core.run"}),
        (r"subprocess\.Popen\(|(?<!psutil)\.Process\(", {"backend.processes"}),
    ],
    ids=["the list of callbacks", "the datamodule", "starting a process"],
)
def test_only_one_seam_reaches_for(pattern, places):
    found = {name for name, tree in TREES.items() if re.search(pattern, _code(tree))}
    assert found == {f"lightning_rl.{place}" for place in places}


@functools.cache
def _code(tree):
    """Its calls and attributes, without the text of its messages."""
    parts = (node for node in ast.walk(tree) if isinstance(node, ast.Attribute | ast.Call))
    return "\n".join(re.sub(r"(['\"]).*\1", "", ast.unparse(part)) for part in parts)
