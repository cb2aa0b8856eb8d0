"""The one way to start, watch and end a process of ours."""

import atexit
import contextlib
import ctypes
import gc
import json
import math
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Literal

from lightning_rl.backend.signals import handling, ignore_signals, outlast_signals, signals_held

#: How long a stopped job has to save its checkpoint.
GRACE_SECONDS = 60.0
#: The longest sleep. Ray's cancellation raises KeyboardInterrupt, but does not wake a sleeping process.
NAP_SECONDS = 0.02
PR_SET_PDEATHSIG = 1
#: What torch imports only once an optimiser is made, and so every job would.
SLOW_IMPORTS = ("torch._dynamo",)
ROOT = str(Path(__file__).resolve().parents[2])
#: - A `runner` outlasts signals to our group, since the last save needs it, and dies with us.
#: - A `job` takes those signals itself. If we die, it is asked to stop, so that it saves.
#: - A `rank` is out of our group, and dies with us.
#: - A `service` is out of our group, and outlives us. It must end when its pipe does. Unless it sets handlers
#:   of its own, as Ray does, it outlasts a scheduler's signals to the whole job.
#: The first two import the user's script, as `multiprocessing` does, and the others never.
Role = Literal["runner", "job", "rank", "service"]
PROGRAM = f"""\
import json, sys
sys.path[:] = json.loads(sys.argv[1]) or sys.path
sys.path.append(sys.argv[2])
from {__name__} import enter_program
enter_program(int(sys.argv[3]))
"""


class Child:
    """Runs `target(pipe, *args)` in a new process. Our end of that pipe is `pipe`."""

    def __init__(
        self,
        role: Role,
        target: Callable[..., object],
        *args: object,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self.role, self._polling = role, threading.Lock()
        self.pipe, theirs = multiprocessing.Pipe()
        # Only a service's errors are kept, since it has no terminal to itself.
        self._errors = tempfile.TemporaryFile() if role == "service" else None  # noqa: SIM115
        # Pickled apart, so that the target's imports come after the process has taken on its role.
        job = pickle.dumps((target, args))
        environment = dict(os.environ if environment is None else environment)
        with theirs:
            if role in ("runner", "job"):
                self._process: Any = _context(role).Process(
                    target=_enter, args=(theirs, role, job, environment)
                )
                with signals_held() if role == "runner" else contextlib.nullcontext():
                    self._process.start()
                atexit.register(self.kill)  # Else `multiprocessing` would wait for it there.
            else:
                self._process = self._start_program(theirs.fileno(), environment)
        self.pid: int = self._process.pid
        if role in ("rank", "service"):
            self.send((role, job, None, os.getpid()))

    def _start_program(self, handle: int, environment: dict[str, str]) -> subprocess.Popen:
        if sys.platform == "win32":
            os.set_handle_inheritable(handle, True)
            options = {"startupinfo": subprocess.STARTUPINFO(lpAttributeList={"handle_list": [handle]})}
        else:
            options: dict[str, Any] = {"pass_fds": [handle], "process_group": 0}
        if self._errors is not None:
            options |= {"stdout": subprocess.DEVNULL, "stderr": self._errors}
        path = json.dumps(sys.path if self.role == "rank" else None)
        command = [sys.executable, "-P", "-c", PROGRAM, path, ROOT, str(handle)]
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, env=environment, **options)

    def send(self, message: object) -> None:
        """To a process that has died, nothing is sent. `receive` or `wait` says why it died."""
        with contextlib.suppress(OSError):
            self.pipe.send(message)

    def receive(self) -> Any:
        """The next message. Raises EOFError once it has died, even if a child of its holds the pipe open."""
        with contextlib.suppress(OSError):
            while not self.pipe.poll(10 * NAP_SECONDS) and self.wait(0) is None:
                pass
            if self.pipe.poll():
                return self.pipe.recv()
        raise EOFError

    def wait(self, seconds: float = math.inf) -> int | None:
        """Its exit code, which is minus the signal's number if one ended it; None if it is still running."""
        deadline = time.monotonic() + seconds
        while True:
            with self._polling:
                code = self._process.exitcode if self.role in ("runner", "job") else self._process.poll()
            if code is not None:
                atexit.unregister(self.kill)
            if code is not None or time.monotonic() >= deadline:
                return code
            time.sleep(NAP_SECONDS)

    def send_signal(self, number: int) -> None:
        if self.wait(0) is None:
            os.kill(self.pid, number)

    def kill(self) -> None:
        if self.wait(0) is None:
            self._process.kill()
            self.wait()

    def finish(self) -> str | None:
        """Tell a service that we are done, and wait. Returns the last line of its errors if it failed."""
        assert self._errors is not None
        self.send(None)  # Closing is not enough, since a forked child of ours may hold the pipe open.
        with self.pipe, self._errors:
            if self.wait() == 0:
                return None
            self._errors.seek(0)
            errors = self._errors.read().decode(errors="replace")
        return errors.strip().rpartition("\n")[2] or "its process was killed"


def end_all(children: Sequence[Child], patience: float) -> None:
    """Wait for them together, and kill those that are left; at once, if the wait is interrupted."""
    deadline = time.monotonic() + patience
    try:
        for child in children:
            child.wait(deadline - time.monotonic())
    finally:
        for child in children:
            child.kill()


def await_parent(pipe: Connection) -> None:
    """In a service: until the parent calls `finish`, or dies."""
    with contextlib.suppress(EOFError, OSError):
        pipe.recv()


def _context(role: Role) -> Any:
    wanted = role == "job" or multiprocessing.get_start_method(allow_none=True) == "forkserver"
    forks = wanted and "forkserver" in multiprocessing.get_all_start_methods()
    return multiprocessing.get_context("forkserver" if forks else "spawn")


def preload(modules: Sequence[str]) -> None:
    """Start the server that jobs are forked from, so that only it pays for importing `modules`."""
    if (context := _context("job")).get_start_method() == "forkserver":
        from multiprocessing import forkserver

        context.set_forkserver_preload(list(modules))
        # It ignores our `sys.path`. With SIGINT ignored, Ctrl-C in its imports prints no traceback.
        with variables(PYTHONPATH=os.pathsep.join(sys.path)), handling(signal.SIGINT, signal.SIG_IGN):
            forkserver.ensure_running()


@contextlib.contextmanager
def variables(**values: str) -> Iterator[None]:
    """Environment variables, for a while."""
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(before)


# The rest runs in the child.


def enter_program(handle: int) -> None:
    pipe = type(multiprocessing.Pipe()[0])(handle)  # Windows has a class of its own.
    _enter(pipe, *pipe.recv())


def _enter(
    pipe: Connection, role: Role, job: bytes, environment: dict[str, str] | None, parent: int | None = None
) -> None:
    if environment is not None:  # A fork server's is as old as the server.
        os.environ.clear()
        os.environ.update(environment)
    if role == "runner":
        become_helper()
    elif role == "rank":
        _die_with_parent()
        if os.getppid() != parent:
            os._exit(1)
    elif role == "service":
        outlast_signals()
    elif role == "job":
        gc.freeze()  # A collection would walk everything that the server imported, and copy its memory.
        multiprocessing.set_start_method("spawn", force=True)  # Or its own runners would join our server.
        _after_parent(_stop_then_exit)
    target, args = pickle.loads(job)
    target(pipe, *args)


def become_helper() -> None:
    """A runner's role, also for the workers that Gymnasium starts."""
    ignore_signals()
    _die_with_parent()
    _after_parent(lambda: os._exit(1))


def _die_with_parent() -> None:
    if sys.platform == "linux":  # This works even while a stuck simulator holds the interpreter's lock.
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def _after_parent(action: Callable[[], object]) -> None:
    if (parent := multiprocessing.parent_process()) is not None:

        def follow() -> None:
            parent.join()
            action()

        threading.Thread(target=follow, daemon=True).start()


def _stop_then_exit() -> None:
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(GRACE_SECONDS)
    os._exit(1)
