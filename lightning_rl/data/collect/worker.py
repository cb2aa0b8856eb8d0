"""A collector in another process, on TorchRL's process or Ray collectors."""

import concurrent.futures as futures
import contextlib
import copy
import sys
import traceback
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import cloudpickle
import gymnasium as gym
import psutil
import torch
from torchrl.collectors import MultiSyncCollector

from lightning_rl.backend.processes import die_with_parent, ignore_signals, signals_held
from lightning_rl.core.policy import Policy
from lightning_rl.data.collect.collector import Host, RolloutCollector
from lightning_rl.data.collect.messages import pack, unpack
from lightning_rl.envs.adapters.gymnasium import EnvBatch
from lightning_rl.envs.adapters.torchrl import StockCollector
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

    Each worker has a TorchRL collector to itself: one with several ends them all when any dies. Jobs go
    through its `map_fn`. Its iterator would wait forever for a hung worker, and its weight updates can land
    in the middle of a rollout, which would leave a batch with no one version.
    """

    def __init__(
        self,
        policy: Policy,
        source: EnvSource,
        num_envs: int,
        stock: bool,
        engine: Engine = "process",
        seed: int = 0,
    ) -> None:
        """`stock` says that the environments are TorchRL's. The Ray engine needs Ray to be initialised.

        `seed` is for what the environments draw from the global generators while they are made.
        """
        self._engine: Any = None
        self._ray, self._answered, self._closing = engine == "ray", False, False
        # The id may have been registered by code that the worker never runs.
        spec = gym.registry.get(source.env) if isinstance(source.env, str) else None
        try:
            envs, agent = cloudpickle.dumps((source, spec)), cloudpickle.dumps(copy.deepcopy(policy).cpu())
        except Exception as error:
            raise ConfigError(
                f"Another process needs copies of the environment's recipe and the policy: {error}"
            ) from error
        options = {
            "create_env_fn": [partial(_open_envs, envs, num_envs, seed)],
            "policy_factory": partial(_open_policy, agent),
            "collector_class": StockCollector if stock else RolloutCollector,
            "frames_per_batch": num_envs,
            "weight_sync_schemes": {},
        }
        self._thread = futures.ThreadPoolExecutor(1, "lightning_rl-worker")
        self._started = self._thread.submit(self._start, options, torch.get_num_threads())

    def _start(self, options: dict[str, Any], threads: int) -> None:
        if self._ray:
            from torchrl.collectors.distributed import RayCollector

            warnings.filterwarnings("ignore", "The policy is not an nn.Module")  # It has only the factory.
            self._engine = RayCollector(num_collectors=1, remote_configs={"num_cpus": 1}, **options)
            return
        # Kept before it is built, so that a process that hangs in starting can be found and killed.
        self._engine = MultiSyncCollector.__new__(MultiSyncCollector)
        with signals_held():
            self._engine.__init__(init_fn=_prepare_process, num_threads=threads, use_buffers=False, **options)

    def submit(self, function: Callable[..., Any], *args: Any) -> futures.Future:
        """Queue a job. Its arguments are copied now."""
        job = pack((function, args))
        return self._thread.submit(lambda: None if self._closing else self._send(job))

    def _send(self, job: bytes) -> bytes:
        self._started.result()
        return self._engine.map_fn("run", [(_run, job)])[0]

    def result(self, job: futures.Future, timeout: float) -> Any:
        """What a job returned. Raises what it raised, or `WorkerLost`."""
        patience = timeout + START_SECONDS * (not self._answered)
        if not futures.wait([job], patience).done:
            advice = "If runners are only slow, raise --runners.timeout."
            if self._ray and not self._answered:
                advice = "Has the cluster a free CPU for each runner?"
            raise WorkerLost(f"did not answer in {patience:g} s", advice)
        if (error := job.exception()) is not None:
            if isinstance(error, ConfigError):  # From opening the environments.
                raise ConfigError(f"In another process: {str(error).splitlines()[0]}") from error
            guard = 'A script that starts runners needs `if __name__ == "__main__":`.'
            raise WorkerLost(
                self._describe_death(error), "" if self._answered or self._ray else guard
            ) from error
        self._answered = True
        value, raised, trace = unpack(job.result())
        if raised is not None:
            raise raised from RuntimeError(f"In another process:\n{trace}")
        return value

    def _describe_death(self, error: BaseException) -> str:
        for process in self._processes() if isinstance(error, EOFError | OSError) else ():
            process.join(1)
            if process.exitcode is not None:
                return f"died (exit code {process.exitcode})"
        last_line = str(error).strip().rpartition("\n")[2]
        return f"died ({type(error).__name__}: {last_line[:200]})"

    def _processes(self) -> list[Any]:
        return [process for process in getattr(self._engine, "procs", []) if not process._closed]

    def close(self, kill: bool = False) -> None:
        """Drop the queued jobs and end the process. Unless `kill`, it may close its environments."""
        if self._closing:
            return
        threads, self._closing = torch.get_num_threads(), True
        if not kill:
            futures.wait([self._thread.submit(self._send, pack((_close, ())))], CLOSE_SECONDS)
        idle = self._thread.submit(self._kill)
        while not futures.wait([idle], 0.05).done:  # It may be starting the process just now.
            self._kill()
        with contextlib.suppress(Exception):  # A collector that failed to start has nothing to stop.
            self._engine.shutdown(timeout=CLOSE_SECONDS)
        self._thread.shutdown()
        torch.set_num_threads(threads)  # TorchRL adds one for each worker that it stops.

    def _kill(self) -> None:
        with contextlib.suppress(ValueError, IndexError):  # The other thread got there first.
            if self._ray and self._engine is not None:
                self._engine.stop_remote_collectors()
            for process in self._processes():
                with contextlib.suppress(psutil.Error):  # A simulator of its own may be what is stuck.
                    for child in (
                        psutil.Process(process.pid).children(recursive=True) if process.is_alive() else ()
                    ):
                        child.kill()
                process.kill()
                process.join()


# The rest runs in the worker.


def _prepare_process() -> None:
    ignore_signals()
    die_with_parent()


def _open_envs(recipe: bytes, num_envs: int, seed: int) -> Any:
    source, spec = cloudpickle.loads(recipe)
    if spec is not None:
        gym.registry.setdefault(spec.id, spec)
    seed_globals(seed)
    envs = source.open(num_envs)
    return Host(envs) if isinstance(envs, EnvBatch) else envs


def _open_policy(pickled: bytes) -> Policy:
    return cloudpickle.loads(pickled).eval()


def _run(collector: RolloutCollector, job: bytes) -> bytes:
    function, args = unpack(job)
    try:
        return pack((function(collector, *args), None, ""))
    except Exception as error:
        ours = isinstance(error, LightningRLError)  # Another kind may not survive pickling.
        return pack((None, error if ours else TrainingError(repr(error)), traceback.format_exc()))


def _close(collector: RolloutCollector) -> None:
    collector.shutdown(raise_on_error=False)
    sys.stdout.flush()
