"""Each role of a child process."""

import multiprocessing
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from lightning_rl.backend.processes import Child
from tests.support import children
from tests.support.cluster import survivors
from tests.support.helpers import ROOT

PARENT = """
import os, signal, sys
from lightning_rl.backend.processes import Child
from tests.support import children
child = Child(sys.argv[1], children.linger)
print(child.receive(), flush=True)
os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))


@pytest.mark.parametrize("role", ["runner", "rank", "service"])
def test_a_child_answers_and_its_death_is_seen(role):
    child = Child(role, children.linger, environment=os.environ | {"WORD": "given"})
    assert child.receive() == child.pid and child.receive() == "given"
    assert (os.getpgid(child.pid) == os.getpgrp()) == (role == "runner") and child.wait(0) is None
    child.send_signal(signal.SIGTERM)
    assert child.wait(60 if role == "rank" else 0.5) == (-signal.SIGTERM if role == "rank" else None)
    child.kill()
    with pytest.raises(EOFError):
        child.receive()


@pytest.mark.parametrize(
    ("role", "last_words"), [("runner", None), ("rank", None), ("job", "stopped"), ("service", "finished")]
)
def test_no_child_outlasts_a_killed_parent_and_those_that_save_get_to(role, last_words):
    with subprocess.Popen([sys.executable, "-c", PARENT, role], stdout=subprocess.PIPE) as parent:
        pid = int(parent.stdout.readline())
    assert not survivors([process for process in psutil.process_iter() if process.pid == pid])
    assert (Path("words").read_text() if Path("words").exists() else None) == last_words


def test_a_service_that_fails_says_why():
    assert Child("service", children.fail).finish() == "ValueError: no luck"


def test_a_service_starts_from_a_daemon_too():
    """As when a user's own `multiprocessing.Pool` trains."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(children.run_a_service) == "ValueError: no luck"
