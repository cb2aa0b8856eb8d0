"""Arranging, inside a run's own process, for it to be killed at an arbitrary moment."""

import contextlib
import itertools
import multiprocessing
import os
import signal
import sys
import time
import traceback
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from lightning.pytorch.loops import _TrainingEpochLoop
from mlflow import MlflowClient

from lightning_rl import Checkpoints, EnvDataModule, RunRecord
from lightning_rl.backend import processes as backend
from lightning_rl.runs import uploader
from lightning_rl.runs.delivery import Delivery
from lightning_rl.runs.folder import RunFolder, read_json
from lightning_rl.runs.link import Link
from tests.support.processes import PATIENCE, _before_call

FORK = multiprocessing.get_context("fork")
#: How many writes it takes to open a folder that resumes, and to make a first delivery from it.
OPENING_WRITES, DELIVERY_WRITES = 12, 12


class Kill(NamedTuple):
    #: In a `round`, a `save`, the `opening` of the folder, or a `delivery`.
    moment: str
    #: The whole rounds before it, and how far into that moment it comes.
    rounds: int
    share: float
    #: Whether the uploader `dies` too, dies once it has `caught up`, or `outlives` the trainer.
    uploader: str


class Uploader(FORK.Process):
    """Forked, since a new interpreter would take seconds to import MLflow. It runs the real code."""

    poll = lambda self: self.exitcode  # noqa: E731

    def __init__(self, child, handle, kill):
        super().__init__()
        self.child, self.handle, self.doom = child, handle, kill

    def run(self):
        os.setpgid(0, 0)
        self.child.pipe.close()
        os.dup2(self.child._errors.fileno(), 2)
        uploader.POLL_SECONDS = 0.02
        if self.doom and self.doom.moment == "delivery":
            _before_call(uploader, "follow", 1, lambda: until(Path(f"paused-{os.getppid()}").exists))
            writes = [(MlflowClient, name) for name in ("log_batch", "log_artifact", "update_run")]
            before_any([*writes, (Link, "save")], int(self.doom.share * DELIVERY_WRITES), die_alone)
            _before_call(Delivery, "push", 2, die_alone)
        backend.enter_program(self.handle)


def say_where(who):
    """In the process's output, for when a test fails."""
    names = [frame.name for frame in traceback.extract_stack() if f"{os.sep}lightning_rl" in frame.filename]
    os.write(1, f"Killed the {who} in {' > '.join(names[-5:])}\n".encode())


def die_alone(*_):
    say_where("uploader")
    os.kill(os.getpid(), signal.SIGKILL)


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def before_any(functions, count, action):
    """Act once `count` calls have been made to these functions together, before the next."""
    calls = itertools.count()

    def watch(original):
        def watched(*args, **kwargs):
            if next(calls) == count:
                action()
            return original(*args, **kwargs)

        return watched

    for owner, name in functions:
        setattr(owner, name, watch(getattr(owner, name)))


def after_events(count, action):
    left = itertools.count(count, -1)
    sys.setprofile(lambda *_: next(left) > 0 or (sys.setprofile(None), action()))


def inside(owner, name, call, share, action):
    """Act in the call after a method's `call`th, at a `share` of that one's calls and returns."""
    original, calls, events = getattr(owner, name), itertools.count(1), itertools.count()

    def watched(*args, **kwargs):
        if (number := next(calls)) == call:
            sys.setprofile(lambda *_: next(events))
        elif number > call:
            after_events(int(share * next(events)), action)
        result = original(*args, **kwargs)
        sys.setprofile(None)
        if number > call:  # It was the shorter of the two.
            action()
        return result

    setattr(owner, name, watched)


def arrange(kill, run_dir):
    """With no `kill`, only make the run's other processes quick to start."""
    folder, uploaders = RunFolder(run_dir), []

    def start(child, handle, environment):
        uploaders.append(Uploader(child, handle, kill))
        uploaders[-1].start()
        return uploaders[-1]

    def start_uploader(original=uploader._start):
        with mock.patch.object(backend.Child, "_start_program", start):  # Other services start as ever.
            return original()

    def caught_up():
        state, attempt = read_json(folder.delivered), read_json(folder.tracking)["attempt"]
        ours = str(state.get("claims", [""])[-1]).startswith(attempt)
        return ours and state["offset"] == folder.metrics.stat().st_size

    def die():
        if kill.moment == "delivery":
            Path(f"paused-{os.getpid()}").touch()
            until(lambda: uploaders[0].exitcode is not None)
            assert uploaders[0].exitcode == -signal.SIGKILL
        elif kill.uploader == "caught up" and kill.moment != "opening":
            until(caught_up)
        if kill.uploader != "outlives":
            with contextlib.suppress(ProcessLookupError):
                uploaders[0].kill()
        say_where("trainer")
        os.killpg(0, signal.SIGKILL)

    uploader._start, backend._context = start_uploader, lambda role: FORK
    match kill and kill.moment:
        case "round":
            inside(_TrainingEpochLoop, "advance", kill.rounds, kill.share, die)
        case "save":
            inside(Checkpoints, "_save", 1, kill.share, die)
        case "opening":
            writes, count = [(os, "fsync"), (os, "replace"), (os, "unlink")], int(kill.share * OPENING_WRITES)
            _before_call(RunRecord, "_discard", 1, lambda: before_any(writes, count, die))
            _before_call(EnvDataModule, "next_round", 1, die)
        case "delivery":
            _before_call(EnvDataModule, "next_round", kill.rounds + 1, die)
