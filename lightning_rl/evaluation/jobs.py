"""Playing the evaluations of a run, here or in another process while training goes on."""

import time
from concurrent.futures import Future
from typing import NamedTuple

from torch import Tensor

from lightning_rl.core.batches import Episode, Rollout, Transitions
from lightning_rl.core.policy import Policy
from lightning_rl.core.run import Sharing
from lightning_rl.data.collect.collector import Collector
from lightning_rl.data.collect.messages import load_weights
from lightning_rl.data.collect.whole_episodes import Play, frozen_collector
from lightning_rl.data.collect.worker import Worker, WorkerLost
from lightning_rl.envs.source import EnvSource
from lightning_rl.envs.tasks import TaskMix
from lightning_rl.errors import ConfigError, notice_once, notices
from lightning_rl.evaluation.playing import play_tasks


class Job(NamedTuple):
    weights: list[Tensor]
    play: Play
    mixes: list[TaskMix | None]
    contexts: list[Transitions]
    keep_rollouts: bool


def _play(collector: Collector, job: Job) -> tuple[list[Episode], list[Rollout]]:
    load_weights(collector.policy, job.weights)
    waves: list[Rollout] = []
    return play_tasks(
        collector, job.play, job.mixes, job.contexts, waves.append if job.keep_rollouts else None
    ), waves


class Evaluator:
    """Plays one job at a time: in a worker if given a `timeout`, else here when its result is wanted."""

    def __init__(
        self,
        policy: Policy,
        source: EnvSource,
        copies: int,
        timeout: float | None,
        sharing: Sharing | None = None,
    ) -> None:
        self.source, self._timeout = source.for_evaluation(policy.spaces), timeout or 0
        self._recipe = policy, self.source, copies
        self._local: Collector | None = None
        self._sharing, self._shares = sharing, bool(sharing and sharing.required)
        self._worker = Worker(*self._recipe) if timeout and not self._shares else None
        self._sent: Future | None = None

    def begin(self, job: Job) -> None:
        self._job, self._deadline = job, time.monotonic() + self._timeout
        self._sent = self._worker.submit(_play, job) if self._worker else None

    @property
    def busy(self) -> bool:
        """Whether `finish` should be put off."""
        return self._sent is not None and not self._sent.done() and time.monotonic() < self._deadline

    @property
    def cuts_episodes(self) -> bool:
        """Whether it has had to play in training's copies, and cannot put them back."""
        return self._shares and not (self._sharing and self._sharing.restores)

    def finish(self) -> tuple[list[Episode], list[Rollout]]:
        """The episodes, and their steps if those were asked for."""
        if self._worker is not None and self._sent is not None:
            try:
                return self._worker.result(self._sent, max(self._deadline - time.monotonic(), 0))
            except WorkerLost:
                notices.warning(
                    "The evaluation process died or took longer than --runners.timeout, so evaluation goes "
                    "on between rounds."
                )
                worker, self._worker = self._worker, None
                worker.close(kill=True)
        if self._local is not None and not self._local.envs.resets:
            self._local.close()  # A new one, or this evaluation would depend on the last.
            self._local = None
        if self._local is None and not self._shares:
            self._open()
        if self._local is not None:
            return _play(self._local, self._job)
        assert self._sharing is not None
        after = (
            "go on afterwards"
            if self._sharing.restores
            else "are cut short, since it has no state to restore, so train/return omits the long ones"
        )
        notice_once(f"Evaluation plays in the training copies of {self.source.name}. Their episodes {after}.")
        with self._sharing.lend() as envs:
            return _play(Collector(envs, self._recipe[0].copy_for(envs.spaces, self.source.name)), self._job)

    def _open(self) -> None:
        try:
            self._local = frozen_collector(*self._recipe, seed=self._job.play.seed if self._sharing else 0)
        except ConfigError as error:
            if self._sharing is None:
                raise
            notices.warning(f"There can be no second instance to evaluate in. {str(error).splitlines()[0]}")
            self._shares = True

    def close(self) -> None:
        if self._worker is not None:
            self._worker.close(kill=self.busy)
        if self._local is not None:
            self._local.close()
