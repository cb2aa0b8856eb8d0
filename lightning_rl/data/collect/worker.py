"""A collector in another process, or in a Ray actor."""

import concurrent.futures as futures
import contextlib
import copy
import functools
import importlib
import sys
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, Literal

import cloudpickle
import gymnasium as gym
import psutil
import torch

from lightning_rl.backend.processes import Child
from lightning_rl.backend.pulse import PULSE
from lightning_rl.core.policy import Policy
from lightning_rl.data.collect.collector import Collector
from lightning_rl.data.collect.local_code import LocalCode
from lightning_rl.data.collect.messages import pack, unpack
from lightning_rl.envs.adapters.opening import open_batch
from lightning_rl.envs.making import silence_construction
from lightning_rl.envs.seeding import seed_globals
from lightning_rl.envs.source import EnvSource
from lightning_rl.errors import ConfigError, LightningRLError, TrainingError

Engine = Literal["process", "ray"]
#: Added to the timeout of a worker's first job, for its imports.
START_SECONDS = 120.0
CLOSE_SECONDS = 5.0


class WorkerLost(Exception):
    """The worker died or did not answer. The message says which, as in "died (exit code -9)"."""

    def __init__(self, what: str, advice: str = "") -> None:
        super().__init__(what)
        self.advice = advice and f" {advice}"


class Worker:
    """Runs `function(collector, *args)` jobs in order, beside environments and a copy of the policy.

    TorchRL's process collectors end every worker when one dies, wait forever for one that hangs, and can
    change weights in the middle of a rollout, which would leave a batch with no one version.
    """

    def __init__(
        self,
        policy: Policy,
        source: EnvSource,
        num_envs: int,
        engine: Engine = "process",
        seed: int = 0,
        compiled: bool = False,
    ) -> None:
        """`seed` is for what environments draw while they are made. The Ray engine needs Ray running."""
        self._ray, self._answered, self._closing = engine == "ray", False, False
        # The id may have been registered by code that the worker never runs.
        spec = gym.registry.get(source.env) if isinstance(source.env, str) else None
        try:
            recipe = cloudpickle.dumps((source, spec, num_envs, seed, copy.deepcopy(policy).cpu(), compiled))
        except Exception as error:
            raise ConfigError(
                f"Another process needs copies of the environment's recipe and the policy: {error}"
            ) from error
        self._remote = _RayActor() if self._ray else _Process()
        # A thread waits for the answers, so that neither side blocks on a full pipe.
        self._thread = futures.ThreadPoolExecutor(1, "lightning_rl-worker")
        self._thread.submit(self._remote.call, recipe)

    def submit(self, function: Callable[..., Any], *args: object) -> futures.Future:
        """Queue a job. Its arguments are copied now."""
        job = pack((function, args))
        return self._thread.submit(lambda: None if self._closing else self._remote.call(job))

    def result(self, job: futures.Future, timeout: float) -> Any:
        """What a job returned. Raises what it raised, or `WorkerLost`."""
        patience = timeout + START_SECONDS * (not self._answered)
        with PULSE.excused():
            answered = futures.wait([job], patience).done
        if not answered:
            advice = "If runners are only slow, raise --runners.timeout."
            if self._ray and not self._answered:
                advice = "Has the cluster a free CPU for each runner?"
            raise WorkerLost(f"did not answer in {patience:g} s", advice)
        if (error := job.exception()) is not None:
            guard = 'A script that starts runners needs `if __name__ == "__main__":`.'
            reason = str(error).strip().rpartition("\n")[2][:200]
            raise WorkerLost(f"died ({reason})", "" if self._answered or self._ray else guard) from error
        self._answered = True
        value, raised, trace = unpack(job.result())
        if raised is not None:
            raise raised from RuntimeError(f"In another process:\n{trace}")
        return value

    def close(self, kill: bool = False) -> None:
        """Drop the queued jobs and end the process. Unless `kill`, it may close its environments."""
        if self._closing:
            return
        self._closing = True
        if not kill:
            futures.wait([self._thread.submit(self._remote.call, pack((_close, ())))], CLOSE_SECONDS)
        self._remote.kill()
        self._thread.shutdown()


class _Process:
    def __init__(self) -> None:
        self._child = Child("runner", _serve)

    def call(self, message: bytes) -> bytes:
        self._child.send(message)
        try:
            return self._child.receive()
        except EOFError:
            raise EOFError(f"exit code {self._child.wait(1)}") from None

    def kill(self) -> None:
        with contextlib.suppress(psutil.Error):  # A simulator of its own may be what is stuck.
            for process in (
                psutil.Process(self._child.pid).children(True) if self._child.wait(0) is None else ()
            ):
                process.kill()
        self._child.kill()


class _RayActor:
    def __init__(self) -> None:
        self._ray = importlib.import_module("ray")
        self._actor = self._ray.remote(num_cpus=1)(_Server).remote(LocalCode.imported())

    def call(self, message: bytes) -> bytes:
        return self._ray.get(self._actor.answer.remote(message))

    def kill(self) -> None:
        self._ray.kill(self._actor)


# The rest runs in the worker.

_until_closed = contextlib.ExitStack()


class _Server:
    """The first message is the recipe, and each later one a job."""

    def __init__(self, code: LocalCode | None = None) -> None:
        torch.set_num_threads(1)
        if code is not None:
            _until_closed.enter_context(code.available())
        self._recipe = b""

    @functools.cached_property
    def _collector(self) -> Collector:
        try:
            source, spec, num_envs, seed, policy, compiled = cloudpickle.loads(self._recipe)
            if spec is not None:
                gym.registry.setdefault(spec.id, spec)
            seed_globals(seed)
            silence_construction()
            return Collector(open_batch(source, num_envs), policy.eval(), compiled)
        except ConfigError as error:
            raise ConfigError(f"In another process: {error}") from error
        except Exception as error:
            raise WorkerLost(f"died ({type(error).__name__}: {error})") from error

    def answer(self, message: bytes) -> bytes:
        if not self._recipe:
            self._recipe = message
            return b""
        try:
            function, args = unpack(message)
            return pack((function(self._collector, *args), None, ""))
        except Exception as error:
            ours = isinstance(error, LightningRLError | WorkerLost)  # Another kind may not survive pickling.
            return pack((None, error if ours else TrainingError(repr(error)), traceback.format_exc()))


def _serve(pipe: Connection) -> None:
    server = _Server()
    with contextlib.suppress(EOFError, OSError):
        while True:
            pipe.send(server.answer(pipe.recv()))


def _close(collector: Collector) -> None:
    with _until_closed:
        collector.close()
    sys.stdout.flush()
