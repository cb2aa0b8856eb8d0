"""A pool whose jobs are Ray tasks.

Each task runs its job in a `Pool` of one, on whichever machine Ray picks. So a job has a fresh process, a log
and time to save, as it does here, and Ray's cancellation plays the part of Ctrl-C.
"""

import contextlib
import math
import os
import signal
import sys
import time
import uuid
from collections.abc import Sequence
from concurrent import futures
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_rl.backend.processes import GRACE_SECONDS
from lightning_rl.backend.ray_cluster import connected
from lightning_rl.backend.signals import handling
from lightning_rl.errors import LightningRLError
from lightning_rl.studies.pool import Ask, BasePool, Outcome, Pool, Work

if TYPE_CHECKING:
    from ray import ObjectRef
    from ray.util.queue import Queue

#: The starts of the names of the environment variables that follow a job. The rest are its machine's.
FORWARDED = ("MLFLOW_", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS")
#: How long a task has to kill a job that is out of time.
KILL_SECONDS = 5.0


@dataclass
class _Task:
    key: object
    name: str
    ref: "ObjectRef"
    #: We wait on futures, since `ray.wait` loses the exit code of a signal's handler.
    future: futures.Future
    saves: bool
    answer: Ask | None
    replies: "Queue | None"


class RayPool(BasePool):
    """On a private instance, jobs share the cores. On a cluster, each reserves a CPU for each thread."""

    def __init__(
        self, size: int, preload: Sequence[str] = (), address: str | None = None, dashboard: bool = False
    ) -> None:
        super().__init__(size, preload)
        self._address, self._dashboard = address, dashboard
        if address is not None:
            self.threads = 1
        self._questions: Any = None  # A Queue, whose type hides its actor's remote calls.
        self._question: futures.Future = futures.Future()
        self._spare_queues: list[Queue] = []

    def _open(self, stack: contextlib.ExitStack) -> None:
        self._ray = stack.enter_context(connected(self._address, self._dashboard, self.size))
        self._remote = self._ray.remote(
            max_retries=0,
            # Ray would set OMP_NUM_THREADS, which a run takes for the user's wish.
            runtime_env={"env_vars": {"RAY_NUM_THREADS_ENV_VARS": ""}},
        )(_host)

    def make_room(self, threads: int) -> str | None:
        if self._address is None:
            return super().make_room(threads)
        self.threads = threads
        if any(node["Alive"] and node["Resources"].get("CPU", 0) >= threads for node in self._ray.nodes()):
            return None
        return f"No machine of the Ray cluster has {threads} CPU(s), so the runs wait until one joins."

    def start(self, key: object, work: Work, log: Path | None = None, answer: Ask | None = None) -> None:
        name, relay, replies = uuid.uuid4().hex, None, None
        if answer is not None:
            if self._questions is None:
                self._questions = self._new_queue()
                self._listen()
            replies = self._spare_queues.pop() if self._spare_queues else self._new_queue()
            relay = partial(_relay, name, self._questions, replies)
        if log is not None:  # A machine that cannot see it does not share our files.
            log.parent.mkdir(parents=True, exist_ok=True)
            log.touch()
        variables = {var: value for var, value in os.environ.items() if var.startswith(FORWARDED)}
        # A job without a log trains nothing, so it need not wait for a CPU.
        cpus = 0 if log is None else 1 if self._address is None else self.threads
        task = self._remote.options(name=str(log.parent) if log else "check", num_cpus=cpus)
        ref = task.remote(work, log, relay, self._preload, Path.cwd(), sys.argv, variables)
        self._jobs.append(_Task(key, name, ref, ref.future(), log is not None, answer, replies))

    def wait(self, seconds: float = math.inf) -> tuple[Any, Outcome] | None:
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            awaited = [self._question, *(task.future for task in self._jobs)]
            futures.wait(awaited, min(left, 60), futures.FIRST_COMPLETED)
            if self._question.done():
                self._reply()
            for task in self._jobs:
                if task.future.done():
                    self._jobs.remove(task)
                    return task.key, self._outcome(task)
        return None

    def stop(self) -> None:
        tasks, self._jobs = self._jobs, []
        try:
            for task in tasks:
                self._ray.cancel(task.ref, force=not task.saves)
            futures.wait([task.future for task in tasks], GRACE_SECONDS)
        finally:
            for force in (False, True):  # Like a second Ctrl-C, a second cancellation kills the job.
                tasks = [task for task in tasks if not task.future.done()]
                for task in tasks:
                    self._ray.cancel(task.ref, force=force)
                futures.wait([task.future for task in tasks], KILL_SECONDS)

    def _new_queue(self) -> "Queue":
        from ray.util.queue import Queue

        # Beside us, so that losing another machine costs only its own jobs.
        here = {"ray.io/node-id": self._ray.get_runtime_context().get_node_id()}
        return Queue(actor_options={"num_cpus": 0, "label_selector": here})

    def _listen(self) -> None:
        self._question = self._questions.actor.get.remote().future()

    def _reply(self) -> None:
        try:
            name, question = self._question.result()
        except self._ray.exceptions.RayError as error:
            raise LightningRLError(f"Ray failed ({_gist(error)}). The same command resumes.") from error
        self._listen()
        for task in self._jobs:
            if task.name == name:
                task.replies.actor.put.remote(task.answer(question))

    def _outcome(self, task: _Task) -> Outcome:
        try:
            outcome = task.future.result()
        except self._ray.exceptions.RayError as error:
            # A lost worker or machine says nothing about the job; running out of memory does.
            blameless = not isinstance(error, self._ray.exceptions.OutOfMemoryError)
            return Outcome(
                error=LightningRLError(f"Its Ray task failed ({_gist(error)})."), stopped=blameless
            )
        if task.replies is not None:  # Only now: a lost task may have left a `get` that takes the next reply.
            self._spare_queues.append(task.replies)
        return outcome


def _gist(error: Exception) -> str:
    cause = getattr(error, "cause", None) or error
    return f"{type(cause).__name__}: {str(cause).strip().partition(chr(10))[0].rstrip('.')}"


def _host(
    work: Work,
    log: Path | None,
    answer: Ask | None,
    preload: Sequence[str],
    folder: Path,
    argv: list[str],
    variables: dict[str, str],
) -> Outcome:
    """The task. Ray reuses its worker, and with that the server from which jobs are forked."""
    import ray

    if not (needed := folder / (log or "")).exists():
        machine = ray.util.get_node_ip_address()
        message = f"The Ray node {machine} cannot see {needed}. Every node needs it, on a shared file system."
        return Outcome(error=LightningRLError(message), stopped=True)
    os.chdir(folder)
    os.environ.update(variables)
    sys.argv = argv
    vars(sys.modules["__main__"]).pop("__file__", None)  # Or each new process would import Ray's worker.
    # Ray cancels through SIGINT's handler, so a cancellation is lost while that signal is ignored.
    with handling(signal.SIGINT, signal.default_int_handler), Pool(1, preload) as pool:
        if ray.get_runtime_context().is_canceled():
            raise KeyboardInterrupt
        return pool.run(partial(_apart, work), log, answer)


def _relay(name: str, questions: "Queue", replies: "Queue", question: object) -> Any:
    questions.put((name, question))
    return replies.get()


def _apart(work: Work, ask: Ask) -> Any:
    """In the job's process. Ray kills a dead worker's process group, and the job must first save."""
    if hasattr(os, "setpgid"):
        os.setpgid(0, 0)
    return work(ask)
