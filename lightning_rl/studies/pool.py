"""One process per job, none of which outlives the pool."""

import abc
import contextlib
import math
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing import connection
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self

from lightning_rl.backend.limits import usable_cores
from lightning_rl.backend.processes import GRACE_SECONDS, NAP_SECONDS, Child, end_all, preload
from lightning_rl.backend.signals import handling
from lightning_rl.errors import LightningRLError

#: A job's way to put a question to its parent. The answer is None if the parent is stopping.
Ask = Callable[[Any], Any]
Work = Callable[[Ask], Any]


@dataclass
class Outcome:
    """What a job returned, or the error that ended it. `stopped` means that a signal asked it to end."""

    value: Any = None
    error: LightningRLError | None = None
    stopped: bool = False


@dataclass
class _Job:
    key: object
    child: Child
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

    def run(self, work: Work, log: Path | None = None, answer: Ask | None = None) -> Outcome:
        """Run one job in an idle pool, and wait for it."""
        self.start(None, work, log, answer)
        ended = self.wait()
        assert ended is not None
        return ended[1]

    def call(self, work: Work) -> Any:
        """The result of `run`, or its error raised."""
        if (outcome := self.run(work)).error is not None:
            raise outcome.error
        return outcome.value

    @abc.abstractmethod
    def _open(self, stack: contextlib.ExitStack) -> None:
        """Start what the jobs need. `stack` unwinds once they have stopped."""

    @abc.abstractmethod
    def start(self, key: object, work: Work, log: Path | None = None, answer: Ask | None = None) -> None:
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
        preload(self._preload)

    def start(self, key: object, work: Work, log: Path | None = None, answer: Ask | None = None) -> None:
        self._jobs.append(_Job(key, Child("job", _serve, work, log), answer))

    def wait(self, seconds: float = math.inf) -> tuple[Any, Outcome] | None:
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            pipes = [job.child.pipe for job in self._jobs if not job.child.pipe.closed]
            connection.wait(pipes, min(left, 5 * NAP_SECONDS))
            for job in self._jobs:
                code = job.child.wait(0)  # Before reading, so that its last message is not missed.
                _read(job)
                if code is not None:
                    self._jobs.remove(job)
                    job.child.pipe.close()
                    return job.key, job.outcome or _died(code)
        return None

    def stop(self) -> None:
        children, self._jobs = [job.child for job in self._jobs], []
        for child in children:
            child.send_signal(signal.SIGTERM)
            child.pipe.close()
        end_all(children, GRACE_SECONDS)


def _read(job: _Job) -> None:
    while not (pipe := job.child.pipe).closed and pipe.poll():
        try:
            message = job.child.receive()
        except EOFError:
            pipe.close()
            return
        if isinstance(message, Outcome):
            job.outcome = message
        else:
            job.child.send(job.answer(message) if job.answer else None)


def _died(code: int) -> Outcome:
    how = f"was ended by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with {code}"
    return Outcome(error=LightningRLError(f"Its process {how}."), stopped=code == -signal.SIGTERM)


def _serve(pipe: Connection, work: Work, log: Path | None) -> None:
    """The body of a job's process."""

    def ask(question: object) -> Any:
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
        code = error.code if isinstance(error, SystemExit) else 128 + signal.SIGINT
        if not (isinstance(code, int) and code > 128):  # Shells report a signal as 128 + its number.
            raise
        outcome = Outcome(error=LightningRLError("It was stopped by a signal."), stopped=True)
    with contextlib.suppress(OSError):
        pipe.send(outcome)
