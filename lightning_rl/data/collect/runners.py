"""Collecting in other processes, while the learner waits or learns."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from lightning_rl.backend.ray_cluster import connected
from lightning_rl.core.batches import Rollout
from lightning_rl.core.clock import Clock
from lightning_rl.core.policy import Policy
from lightning_rl.data.actor import Actor
from lightning_rl.data.collect.collector import RolloutCollector
from lightning_rl.data.collect.messages import load_weights, weights_of
from lightning_rl.data.collect.worker import Engine, Worker, WorkerLost
from lightning_rl.data.supply import Supply
from lightning_rl.envs.seeding import derive_seed, seed_globals
from lightning_rl.envs.source import EnvSource
from lightning_rl.envs.tasks import TaskMix
from lightning_rl.errors import (
    ConfigError,
    RunnerLost,
    TrainingError,
    at_least,
    idle,
    notices,
    one_of,
    positive,
)


@dataclass(frozen=True)
class Runners:
    """Processes that step the environments, each with a share of them and a copy of the policy.

    Args:
        count: How many. With 0, the learner's own process collects.
        max_lag: Rounds that runners may work ahead of the learner. With 0 they take turns with it.
        engine: Start them as local processes, or as Ray actors.
        ray_address: The Ray cluster to join. Default: start a private one on this machine.
        ray_dashboard: Give that private cluster a dashboard.
        timeout: Seconds to wait for a runner before it counts as hung.
        restarts: How many dead or hung runners are replaced before the run saves and stops.
    """

    count: int = 0
    max_lag: int = 0
    engine: Engine = "process"
    ray_address: str | None = None
    ray_dashboard: bool = False
    timeout: float = 300.0
    restarts: int = 3

    def __post_init__(self) -> None:
        at_least(0, "runners", count=self.count, max_lag=self.max_lag, restarts=self.restarts)
        positive("runners", timeout=self.timeout)
        one_of(("process", "ray"), "runners", engine=self.engine)
        if not self.count and (self.max_lag or self.engine == "ray"):
            raise ConfigError(f"--runners.{'max_lag' if self.max_lag else 'engine'} needs a --runners.count.")
        if not self.count:
            idle(Runners, "runners", "without a --runners.count", restarts=self.restarts)
        if (self.ray_address or self.ray_dashboard) and self.engine != "ray":
            option = "ray_address" if self.ray_address else "ray_dashboard"
            raise ConfigError(f"--runners.{option} needs --runners.engine ray.")


class Order(NamedTuple):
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


class Delivery(NamedTuple):
    rollout: Rollout
    version: int
    seconds: float


class RunnerPool(Supply):
    """A round joins the oldest rollout of every runner, so each environment's stream stays whole."""

    def __init__(
        self, source: EnvSource, num_envs: int, options: Runners, clock: Clock, on_policy: bool
    ) -> None:
        if num_envs < options.count:
            raise ConfigError(f"--data.num_envs is {num_envs}, too few for {options.count} runners.")
        self.options, self._clock, self._on_policy = options, clock, on_policy
        self._sizes = [len(share) for share in np.array_split(range(num_envs), options.count)]
        # Opened only to learn the spaces.
        super().__init__(source, self._sizes[0])
        super().close()
        if self.num_envs != self._sizes[0]:  # The user's own batch keeps its size, in every runner.
            self._sizes = [self.num_envs] * options.count
        self.num_envs, self.regular = sum(self._sizes), False
        self._workers: list[Worker] = []
        #: Rounds to come, oldest first: the order, and each runner's job or what it delivered.
        self._ahead: deque[tuple[Order | None, list[Future | Delivery]]] = deque()
        self._round = self._restarts = 0
        #: Once set, the environments are given up, and a resumed run begins new episodes.
        self.lost: RunnerLost | None = None
        self._cleanup = ExitStack()

    def start(self, policy: Policy, compiled: bool, seed: int, saved: dict[str, Any] | None) -> np.ndarray:
        self._policy, self._compiled, self._seed = policy, compiled, seed
        options, count = self.options, self.options.count
        if options.engine == "ray":
            self._cleanup.enter_context(connected(options.ray_address, options.ray_dashboard, count))
        snapshots = [None] * count
        if saved is not None:
            self._round, snapshots = saved["round"], saved["runners"] or snapshots
            for parts in saved["waiting"]:
                self._ahead.append(
                    (None, [Delivery(Rollout.from_description(r), *rest) for r, *rest in parts])
                )
        for index in range(count):
            self._workers.append(self._hire(index))
        return np.concatenate(self._ask_all(lambda index: self._begin(index, snapshots[index])))

    def _hire(self, index: int) -> Worker:
        recipe = (self._policy, self.source, self._sizes[index], self.stock)
        return Worker(*recipe, self.options.engine, derive_seed(self._seed, index))

    def _begin(self, index: int, saved: dict[str, Any] | None) -> Future:
        seed = derive_seed(self._seed, index, self._round, self._restarts)
        return self._workers[index].submit(_start, self._compiled, seed, self.tasks, saved)

    def _order(self, index: int, order: Order) -> Future:
        return self._workers[index].submit(_fill, order, derive_seed(self._seed, index, order.number))

    def collect(self, steps: int, episodes: int, random_steps: int) -> Rollout:
        if self.lost is not None:
            raise self.lost
        lag, weights = self.options.max_lag, weights_of(self._policy)
        while (position := len(self._ahead)) <= lag:
            random, corrected = max(random_steps - position * steps, 0), self._on_policy and position > 0
            order = Order(self._round, weights, steps, random, self.tasks, corrected, self._round + position)
            self._ahead.append((order, [self._order(index, order) for index in range(len(self._workers))]))
        ready = sum(isinstance(job, Delivery) or job.done() for _, jobs in self._ahead for job in jobs)
        with self._clock.timing("wait"):
            parts = self._receive(0)
        self._ahead.popleft()
        self.metrics = {
            "perf/policy_lag": max(self._round - part.version for part in parts),
            "perf/batches_waiting": ready,
            "perf/runner_restarts": self._restarts,
        }
        for index, part in enumerate(parts):
            self.metrics[f"perf/runner_{index}_steps_per_second"] = part.rollout.steps / part.seconds
        self._round += 1
        return Rollout.beside([part.rollout for part in parts])

    def _receive(self, position: int) -> list[Delivery]:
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
        """The new runner begins new episodes, and is given the orders that the old one left."""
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
            self._workers[index] = self._hire(index)
            try:
                self._workers[index].result(self._begin(index, None), self.options.timeout)
                break
            except WorkerLost as error:
                why = error
        for order, jobs in self._ahead:
            if order is not None and isinstance(jobs[index], Future):
                jobs[index] = self._order(index, order)

    def snapshot(self) -> dict[str, Any]:
        """Waits for the rollouts under way, and keeps them: the environments are already past them."""
        if self.lost is None:
            try:
                waiting = [self._receive(position) for position in range(len(self._ahead))]
                return {
                    "round": self._round,
                    "runners": self._ask_all(lambda index: self._workers[index].submit(_snapshot)),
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


def _start(
    collector: RolloutCollector,
    compiled: bool,
    seed: int,
    tasks: TaskMix | None,
    saved: dict[str, Any] | None,
) -> np.ndarray:
    seed_globals(seed)
    collector.actor = Actor(collector.agent, compiled)
    return collector.open(seed, tasks, saved)


def _fill(collector: RolloutCollector, order: Order, seed: int) -> Delivery:
    began = time.perf_counter()
    seed_globals(seed)
    load_weights(collector.agent, order.weights)
    collector.assign(order.tasks)
    rollout = collector.collect(order.steps, random_steps=order.random_steps)
    if order.with_log_prob:
        rollout.log_prob = collector.agent.log_prob(rollout)  # type: ignore[operator]
    return Delivery(rollout, order.version, time.perf_counter() - began)


def _snapshot(collector: RolloutCollector) -> dict[str, Any]:
    return collector.snapshot()
