"""Collecting in other processes, while the learner waits or learns."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple, cast

import numpy as np
from torch import Tensor

from lightning_rl.backend.ray_cluster import connected
from lightning_rl.config.schema import (
    MAX_PROCESSES,
    Positive,
    Requires,
    UsedWith,
    Whole,
    at_most,
    check_options,
)
from lightning_rl.core.algorithm import Algorithm
from lightning_rl.core.batches import Rollout
from lightning_rl.core.policy import Policy
from lightning_rl.data.collect.collector import Collector
from lightning_rl.data.collect.messages import load_weights, weights_of
from lightning_rl.data.collect.worker import Engine, Worker, WorkerLost
from lightning_rl.envs.seeding import derive_seed, seed_globals
from lightning_rl.envs.source import EnvSource
from lightning_rl.envs.tasks import TaskMix
from lightning_rl.errors import ConfigError, RunnerLost, TrainingError, notices
from lightning_rl.policies.stochastic import StochasticPolicy


@dataclass(frozen=True)
class Runners:
    """Runners are processes that collect experience, each with some of the environments and a policy copy.

    Args:
        count: The number of runners. With 0, the learner's own process collects.
        max_lag: The number of rounds that runners may work ahead of the learner, which also bounds the
            rollouts that are buffered. With 0, runners and learner take turns.
        engine: Whether runners are local processes or Ray actors.
        ray_address: The Ray cluster to join, as `HOST:PORT` or `auto`. Default: a private instance on
            127.0.0.1.
        ray_dashboard: Serve the dashboard of the private Ray instance. Ray's usage statistics stay off unless
            `RAY_USAGE_STATS_ENABLED=1`.
        timeout: The number of seconds to wait for a runner before it counts as hung. It gets 120 more while
            it starts.
        restarts: The number of dead or hung runners that each process of a run replaces. After that, the run
            saves and fails.
    """

    count: Annotated[Whole, at_most(MAX_PROCESSES)] = 0
    max_lag: Annotated[Whole, at_most(MAX_PROCESSES), Requires("count")] = 0
    engine: Annotated[Engine, Requires("count")] = "process"
    ray_address: Annotated[str | None, Requires("engine", "ray")] = None
    ray_dashboard: Annotated[bool, Requires("engine", "ray")] = False
    timeout: Positive = 300.0
    restarts: Annotated[Whole, UsedWith("count")] = 3

    def __post_init__(self) -> None:
        check_options(Runners, "runners", vars(self))

    def share(self, num_envs: int) -> list[int]:
        """The copies of each runner; or with none, of the learner."""
        if num_envs < self.count:
            raise ConfigError(f"--data.num_envs is {num_envs}, too few for {self.count} runners.")
        return [len(share) for share in np.array_split(range(num_envs), self.count or 1)]


class Request(NamedTuple):
    """Everything that decides one runner's next rollout, so that timing decides nothing."""

    #: The rounds that the learner had finished when it took these weights.
    version: int
    weights: list[Tensor]
    steps: int
    random_steps: int
    tasks: TaskMix | None
    with_log_prob: bool
    #: The round that will use the rollout.
    number: int


class Reply(NamedTuple):
    rollout: Rollout
    version: int
    seconds: float


class RunnerPool:
    """In place of a `Collector`. A round joins each runner's oldest rollout, so every stream stays whole."""

    #: Which step of a round failed is known only to its runner.
    steps_taken = 0

    def __init__(
        self, source: EnvSource, sizes: list[int], options: Runners, algorithm: Algorithm, policy: Policy
    ) -> None:
        self._source, self._sizes, self.options, self._algorithm = source, sizes, options, algorithm
        self._policy, self._clock = policy, algorithm.clock
        self._tasks: TaskMix | None = None
        self._workers: list[Worker] = []
        #: Rounds to come, oldest first: the request, and each runner's job or what it delivered.
        self._ahead: deque[tuple[Request | None, list[Future | Reply]]] = deque()
        self._round = self._restarts = 0
        #: Once set, the environments are given up, and a resumed run begins new episodes.
        self.lost: RunnerLost | None = None
        self._cleanup = ExitStack()

    def assign(self, tasks: TaskMix | None) -> None:
        self._tasks = tasks

    def start(self, seed: int, tasks: TaskMix | None, saved: dict[str, Any] | None) -> int:
        self._seed, self._tasks = seed, tasks
        options, count = self.options, self.options.count
        if options.engine == "ray":
            self._cleanup.enter_context(connected(options.ray_address, options.ray_dashboard, count))
        snapshots = [None] * count
        if saved is not None:
            self._round, snapshots = saved["round"], saved["runners"] or snapshots
            for parts in saved["waiting"]:
                self._ahead.append((None, [Reply(Rollout.from_description(r), *rest) for r, *rest in parts]))
        for index in range(count):
            self._workers.append(self._launch(index))
        return sum(self._ask_all(lambda index: self._begin(index, snapshots[index])))

    def _launch(self, index: int) -> Worker:
        compiled = self._algorithm.compile_update
        seed = derive_seed(self._seed, index)
        return Worker(self._policy, self._source, self._sizes[index], self.options.engine, seed, compiled)

    def _begin(self, index: int, saved: dict[str, Any] | None) -> Future:
        seed = derive_seed(self._seed, index, self._round, self._restarts)
        return self._workers[index].submit(_start, seed, self._tasks, saved)

    def _request(self, index: int, request: Request) -> Future:
        return self._workers[index].submit(_fill, request, derive_seed(self._seed, index, request.number))

    def collect(self, steps: int, episodes: int, random_steps: int) -> Rollout:
        if self.lost is not None:
            raise self.lost
        lag, weights = self.options.max_lag, weights_of(self._policy)
        on_policy = self._algorithm.needs.replay is None and hasattr(self._algorithm.policy, "log_prob")
        while (position := len(self._ahead)) <= lag:
            random, corrected = max(random_steps - position * steps, 0), on_policy and position > 0
            request = Request(
                self._round, weights, steps, random, self._tasks, corrected, self._round + position
            )
            self._ahead.append(
                (request, [self._request(index, request) for index in range(len(self._workers))])
            )
        ready = sum(isinstance(job, Reply) or job.done() for _, jobs in self._ahead for job in jobs)
        with self._clock.timing("wait"):
            parts = self._receive(0)
        self._ahead.popleft()
        metrics: dict[str, float] = {
            "perf/policy_lag": max(self._round - part.version for part in parts),
            "perf/batches_waiting": ready,
            "perf/runner_restarts": self._restarts,
        }
        for index, part in enumerate(parts):
            metrics[f"perf/runner_{index}_steps_per_second"] = part.rollout.steps / part.seconds
        self._algorithm.meter.add(metrics)
        self._round += 1
        return Rollout.beside([part.rollout for part in parts])

    def _receive(self, position: int) -> list[Reply]:
        jobs: list[Any] = self._ahead[position][1]
        for index in range(len(jobs)):
            while isinstance(jobs[index], Future):
                try:
                    jobs[index] = self._workers[index].result(jobs[index], self.options.timeout)
                except WorkerLost as error:
                    self._replace(index, error)
        return jobs

    def _ask_all(self, ask: Callable[[int], Future]) -> list[Any]:
        jobs, answers = [ask(index) for index in range(len(self._workers))], list[Any]()
        while (index := len(answers)) < len(jobs):
            try:
                answers.append(self._workers[index].result(jobs[index], self.options.timeout))
            except WorkerLost as error:
                self._replace(index, error)
                jobs[index] = ask(index)
        return answers

    def _replace(self, index: int, why: WorkerLost) -> None:
        """The new runner begins new episodes, and is given the requests that the old one left."""
        while True:
            self._workers[index].close(kill=True)
            what = f"Runner {index} {why} at step {self._clock.env_steps:,}"
            if self._restarts >= self.options.restarts:
                self.lost = RunnerLost(
                    f"{what}, and all {self._restarts} of --runners.restarts are used.{why.advice}"
                )
                raise self.lost from why
            self._restarts += 1
            notices.warning(f"{what}. Replacing it ({self._restarts} of {self.options.restarts} restarts).")
            self._workers[index] = self._launch(index)
            try:
                self._workers[index].result(self._begin(index, None), self.options.timeout)
                break
            except WorkerLost as error:
                why = error
        for request, jobs in self._ahead:
            if request is not None and isinstance(jobs[index], Future):
                jobs[index] = self._request(index, request)

    def snapshot(self) -> dict[str, Any]:
        """Waits for the rollouts under way, and keeps them: the environments are already past them."""
        if self.lost is None:
            try:
                waiting = [self._receive(position) for position in range(len(self._ahead))]
                return {
                    "round": self._round,
                    "runners": self._ask_all(lambda index: self._workers[index].submit(Collector.snapshot)),
                    "waiting": [[(r.describe(), *rest) for r, *rest in parts] for parts in waiting],
                }
            except TrainingError:
                pass  # The save goes ahead. The round that needs that rollout will raise it, if one comes.
        return {"round": self._round, "runners": None, "waiting": []}

    def close(self) -> None:
        with self._cleanup as cleanup:
            while self._workers:
                cleanup.callback(self._workers.pop().close)


# The rest runs in a runner.


def _start(collector: Collector, seed: int, tasks: TaskMix | None, saved: dict[str, Any] | None) -> int:
    seed_globals(seed)
    return collector.start(seed, tasks, saved)


def _fill(collector: Collector, request: Request, seed: int) -> Reply:
    began = time.perf_counter()
    seed_globals(seed)
    load_weights(collector.policy, request.weights)
    collector.assign(request.tasks)
    rollout = collector.collect(request.steps, random_steps=request.random_steps)
    if request.with_log_prob:
        rollout.log_prob = cast(StochasticPolicy, collector.policy).log_prob(rollout)
    return Reply(rollout, request.version, time.perf_counter() - began)
