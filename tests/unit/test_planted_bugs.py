"""The table of `tools.planted_bugs` fits the code, and only a failed check counts as catching a bug."""

import ast
import sys

import pytest

from tests.support.helpers import ROOT
from tests.support.other_programs import output
from tools.planted_bugs import read_bugs, verdict

BUGS = read_bugs()


@pytest.mark.parametrize("bug", BUGS.values(), ids=BUGS)
def test_a_bug_applies_exactly_once_and_names_a_test_that_ci_runs(bug):
    source = (ROOT / bug.file).read_text(encoding="utf-8")
    assert ast.dump(ast.parse(bug.planted_in(source))) != ast.dump(ast.parse(source))
    file, name = bug.test.split("::")
    tests = {getattr(node, "name", None): node for node in ast.parse((ROOT / file).read_bytes()).body}
    assert name in tests
    assert "pytest.mark.slow" not in map(ast.unparse, tests[name].decorator_list)


@pytest.mark.parametrize(
    ("code", "case", "expected"),
    [
        (0, "", "survived"),
        (1, '<failure message="assert 1 == 2"/>', "caught"),
        (1, '<failure message="AssertionError: Scalars are not close!"/>', "caught"),
        (1, '<failure message="NameError: seen"/>', "broken"),
        (1, '<error message="failed on setup with AssertionError"/>', "broken"),
        (2, '<error message="collection failure"/>', "broken"),
        (4, "", "broken"),
        (5, "", "broken"),
    ],
)
def test_only_a_failed_assertion_catches_a_bug(code, case, expected, tmp_path):
    (report := tmp_path / "report.xml").write_text(f"<testsuite><testcase>{case}</testcase></testsuite>")
    assert verdict(code, report) == expected


@pytest.mark.slow
def test_every_planted_bug_is_caught():
    printed = output(sys.executable, "-m", "tools.planted_bugs", cwd=ROOT)
    assert all(name in printed for name in BUGS)
