"""What the tests of child processes run. It imports no torch."""

import os
import signal
import sys
import time
from pathlib import Path

from lightning_rl.backend.processes import Child, await_parent


def linger(pipe):
    """Until a second after the parent's end, if it is allowed to."""
    if "WORD" not in os.environ and signal.getsignal(signal.SIGTERM) != signal.SIG_IGN:
        signal.signal(signal.SIGTERM, lambda *_: (Path("words").write_text("stopped"), sys.exit()))
    pipe.send(os.getpid())
    if "WORD" in os.environ:
        pipe.send(os.environ["WORD"])
    await_parent(pipe)
    time.sleep(1)  # Time for a role that dies with its parent to do so.
    Path("words").write_text("finished")


def fail(pipe):
    raise ValueError("no luck")


def run_a_service():
    return Child("service", fail).finish()
