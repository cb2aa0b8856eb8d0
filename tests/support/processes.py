"""Real processes that run the command line, forked from a server that has the imports done."""

import multiprocessing
import os
import resource
import shlex
import signal
import sys
import tempfile
import threading
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import psutil
import torch

from lightning_rl import EnvDataModule, cli

PATIENCE = 300
CONTEXT = multiprocessing.get_context("forkserver")


def start(target, *args):
    """Call `target(*args)` in a new process."""
    CONTEXT.set_forkserver_preload(["tests.support.preload"])
    process = CONTEXT.Process(target=target, args=args)
    # The server does not inherit `sys.path`, and skips what it cannot import.
    with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):
        process.start()
    return process


class Outcome(NamedTuple):
    code: int
    output: str


class Process:
    """Runs `line` as the leader of a new session. `prepare(*args)` is called there first."""

    def __init__(self, line, prepare=None, *args):
        handle, self.log = tempfile.mkstemp(".log", dir=".")
        os.close(handle)
        self.process = start(_main, line, self.log, prepare, args)

    def wait(self):
        self.process.join(PATIENCE)
        self.process.kill()
        return Outcome(self.process.exitcode, Path(self.log).read_text())

    def survivors(self):
        """The processes of its session that do not end by themselves."""
        members = [process for process in psutil.process_iter() if _session(process) == self.process.pid]
        for _ in range(600):
            psutil.wait_procs(members, 0.1)
            if not (members := [process for process in members if _session(process)]):
                break
        for process in members:
            process.kill()
        return members


def _session(process):
    try:
        return None if process.status() == psutil.STATUS_ZOMBIE else os.getsid(process.pid)
    except (psutil.NoSuchProcess, ProcessLookupError):
        return None


def _main(line, log, prepare, args):
    os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A sweep's server ignores it.
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # So does `nohup pytest`.
    with open(log, "a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    if prepare is not None:
        prepare(*args)
    sys.argv = ["run.py", *shlex.split(line)]
    cli.main()


def _before_call(owner, name, count, action):
    original, calls = getattr(owner, name), iter(range(1, sys.maxsize))

    def counted(*args, **kwargs):
        if next(calls) == count:
            action()
        return original(*args, **kwargs)

    setattr(owner, name, counted)


def signal_in_round(number, round_number, events=0):
    """Signal our own group, `events` calls and returns after a round begins: anywhere, on any machine."""
    left = iter(range(events, -1, -1))

    def count(*_):
        if not next(left):
            sys.setprofile(None)
            os.killpg(os.getpid(), number)

    _before_call(EnvDataModule, "next_round", round_number, lambda: sys.setprofile(count))


def signal_before(owner, name, count, *numbers):
    """Signal our own group before a method's `count`th call."""
    _before_call(owner, name, count, lambda: [os.killpg(os.getpid(), number) for number in numbers])


def signal_in_save(number, save_number):
    """Signal our own group when half of a `last.ckpt` is on disk."""
    save, saves = torch.save, iter(range(1, sys.maxsize))

    def interrupted(checkpoint, file):
        if "optimizer_states" in checkpoint and next(saves) == save_number:
            save(checkpoint, file)
            file.truncate(file.tell() // 2)
            file.seek(0)
            os.killpg(os.getpid(), number)
        save(checkpoint, file)

    torch.save = interrupted


def fill_disk_in_round(round_number, limit):
    def fill():
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))

    _before_call(EnvDataModule, "next_round", round_number, fill)


def pause_in_round(round_number, pipe):
    """Say so through the pipe, then wait for an answer."""
    _before_call(EnvDataModule, "next_round", round_number, lambda: (pipe.send("paused"), pipe.recv()))


def meanwhile_in_round(round_number, action):
    """Call `action` on another thread, once a round has begun."""
    _before_call(EnvDataModule, "next_round", round_number, threading.Thread(target=action).start)
