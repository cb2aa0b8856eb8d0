"""One process per job, none of which outlives the pool."""

import abc
import contextlib
import gc
import math
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing import connection
from pathlib import Path
from typing import Any, Self

from lightning_rl.errors import LightningRLError

#: How long a stopped job has to save its checkpoint.
GRACE_SECONDS = 60.0
#: The longest sleep. Ray's cancellation raises KeyboardInterrupt, but does not wake a sleeping process.
NAP_SECONDS = 0.1

#: A job's way to put a question to its parent. The answer is None if the parent is stopping.
Ask = Callable[[Any], Any]


def usable_cores() -> int:
    """The cores that this process may use, within its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


@dataclass
class Outcome:
    """What a job returned, or the error that ended it. `stopped` means that a signal asked it to end."""

    value: Any = None
    error: LightningRLError | None = None
    stopped: bool = False


@dataclass
class _Job:
    key: Any
    process: Any
    pipe: Any
    answer: Ask | None
    outcome: Outcome | None = None


class BasePool(abc.ABC):
    """Runs up to `size` jobs. Leaving its `with` block asks those still running to stop, and waits.

    A fresh process per job means that a crash or a leak costs one run. They are forked from a server that
    has imported `preload`, so that only the first pays for those imports.
    """

    def __init__(self, size: int, preload: Sequence[str] = ()) -> None:
        self.size = size
        #: A job's share of the cores.
        self.threads = max(usable_cores() // size, 1)
        self._jobs: list[Any] = []
        self._preload = list(preload)

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            stack.enter_context(handling(signal.SIGTERM, lambda number, _: sys.exit(128 + number)))
            self._open(stack)
            stack.callback(self.stop)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    @property
    def running(self) -> list[Any]:
        return [job.key for job in self._jobs]

    @property
    def full(self) -> bool:
        return len(self._jobs) >= self.size

    def make_room(self, threads: int) -> str | None:
        """Expect jobs that insist on this many threads. Returns a warning if they do not fit."""
        if self.size * threads <= (cores := usable_cores()):
            return None
        return (
            f"--jobs {self.size} with {threads} thread(s) each is more than the {cores} usable "
            "core(s), so the runs will slow each other down."
        )

    def call(self, work: Callable[[Ask], Any]) -> Any:
        """Run one job in an idle pool and return its result, or raise its error."""
        self.start(None, work)
        ended = self.wait()
        assert ended is not None
        if ended[1].error is not None:
            raise ended[1].error
        return ended[1].value

    @abc.abstractmethod
    def _open(self, stack: contextlib.ExitStack) -> None:
        """Start what the jobs need. `stack` unwinds once they have stopped."""

    @abc.abstractmethod
    def start(
        self, key: Any, work: Callable[[Ask], Any], log: Path | None = None, answer: Ask | None = None
    ) -> None:
        """Run `work(ask)`, appending its output to `log`. `answer` runs here and replies to `ask`."""

    @abc.abstractmethod
    def wait(self, seconds: float = math.inf) -> tuple[Any, Outcome] | None:
        """The key and outcome of the next job to end, or None if none does in time."""

    @abc.abstractmethod
    def stop(self) -> None:
        """End every job. They get time to save, unless a second signal cuts the wait short."""


class Pool(BasePool):
    """Jobs on this machine."""

    def _open(self, stack: contextlib.ExitStack) -> None:
        forks = "forkserver" in multiprocessing.get_all_start_methods()
        self._context: Any = multiprocessing.get_context("forkserver" if forks else "spawn")
        if forks:
            from multiprocessing import forkserver

            self._context.set_forkserver_preload(self._preload)
            # Inherited, so that Ctrl-C during the imports prints no traceback.
            with handling(signal.SIGINT, signal.SIG_IGN), _passing_on_path():
                forkserver.ensure_running()

    def start(
        self, key: Any, work: Callable[[Ask], Any], log: Path | None = None, answer: Ask | None = None
    ) -> None:
        ours, theirs = self._context.Pipe()
        process = self._context.Process(target=_serve, args=(work, theirs, log, dict(os.environ)))
        process.start()
        self._jobs.append(_Job(key, process, ours, answer))
        theirs.close()

    def wait(self, seconds: float = math.inf) -> tuple[Any, Outcome] | None:
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            pipes = [job.pipe for job in self._jobs if not job.pipe.closed]
            connection.wait([*pipes, *(job.process.sentinel for job in self._jobs)], min(left, NAP_SECONDS))
            for job in self._jobs:
                code = job.process.exitcode  # Before reading, so that its last message is not missed.
                _read(job)
                if code is not None:
                    self._jobs.remove(job)
                    job.pipe.close()
                    return job.key, job.outcome or _died(code)
        return None

    def stop(self) -> None:
        jobs, self._jobs = self._jobs, []
        try:
            for job in jobs:
                job.process.terminate()
                job.pipe.close()
            deadline = time.monotonic() + GRACE_SECONDS
            for job in jobs:
                while job.process.is_alive() and time.monotonic() < deadline:
                    job.process.join(NAP_SECONDS)
        finally:
            for job in jobs:
                if job.process.is_alive():
                    job.process.kill()
                    job.process.join()


@contextlib.contextmanager
def handling(number: int, handler: Any) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, before)


@contextlib.contextmanager
def _passing_on_path() -> Iterator[None]:
    """The fork server ignores our `sys.path`, and would preload whichever copy of a package is installed."""
    before = os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
    try:
        yield
    finally:
        del os.environ["PYTHONPATH"]
        os.environ.update({} if before is None else {"PYTHONPATH": before})


def _read(job: _Job) -> None:
    while not job.pipe.closed and job.pipe.poll():
        try:
            message = job.pipe.recv()
        except (EOFError, OSError):
            job.pipe.close()
            return
        if isinstance(message, Outcome):
            job.outcome = message
        else:
            reply = job.answer(message) if job.answer else None
            with contextlib.suppress(OSError):  # It died while waiting.
                job.pipe.send(reply)


def _died(code: int) -> Outcome:
    how = f"was ended by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with {code}"
    return Outcome(error=LightningRLError(f"Its process {how}."), stopped=code == -signal.SIGTERM)


def _serve(work: Callable[[Ask], Any], pipe: Any, log: Path | None, environment: dict[str, str]) -> None:
    """The body of a job's process."""
    gc.freeze()  # A collection would walk everything that the server imported, and copy its memory.
    os.environ.clear()  # The server's is as old as the server.
    os.environ.update(environment)
    # A job's own workers must not inherit our way of starting, or they would join our server.
    multiprocessing.set_start_method("spawn", force=True)
    threading.Thread(target=_follow_parent, daemon=True).start()

    def ask(question: Any) -> Any:
        with contextlib.suppress(EOFError, OSError):
            pipe.send(question)
            return pipe.recv()
        return None

    try:
        if log is not None:
            log.parent.mkdir(parents=True, exist_ok=True)
            with log.open("ab") as file:
                os.dup2(file.fileno(), 1)
                os.dup2(file.fileno(), 2)
        outcome = Outcome(work(ask))
    except LightningRLError as error:
        if log is not None:
            print(f"Error: {error}", file=sys.stderr)
        outcome = Outcome(error=error)
    except Exception as error:
        traceback.print_exc()
        outcome = Outcome(error=LightningRLError(f"{type(error).__name__}: {error}"))
    except (KeyboardInterrupt, SystemExit) as error:
        code = getattr(error, "code", 128 + signal.SIGINT)
        if not (isinstance(code, int) and code > 128):  # Shells report a signal as 128 + its number.
            raise
        outcome = Outcome(error=LightningRLError("It was stopped by a signal."), stopped=True)
    with contextlib.suppress(OSError):
        pipe.send(outcome)


def _follow_parent() -> None:
    """End this process when its parent dies, even by SIGKILL."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(GRACE_SECONDS)
    os._exit(1)
