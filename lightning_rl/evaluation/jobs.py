"""Playing the evaluations of a run, here or in another process while training goes on."""

import time
from concurrent.futures import Future
from typing import NamedTuple

from torch import Tensor

from lightning_rl.core.batches import Episode, Rollout, Transitions
from lightning_rl.core.policy import Policy
from lightning_rl.data.collect.collector import RolloutCollector
from lightning_rl.data.collect.messages import load_weights
from lightning_rl.data.collect.worker import Worker, WorkerLost
from lightning_rl.envs.source import EnvSource
from lightning_rl.envs.tasks import TaskMix
from lightning_rl.errors import notices
from lightning_rl.evaluation.evaluator import Evaluator, for_evaluation, play


class Trial(NamedTuple):
    """One evaluation to play."""

    weights: list[Tensor]
    episodes: int
    seed: int
    deterministic: bool
    max_steps: int
    keep_experience: bool
    mixes: list[TaskMix | None]
    contexts: list[Transitions]


def _play(collector: RolloutCollector, trial: Trial) -> tuple[list[Episode], list[Rollout]]:
    load_weights(collector.agent, trial.weights)
    waves: list[Rollout] = []
    keep = waves.append if trial.keep_experience else None
    how = (trial.episodes, trial.seed, trial.deterministic, trial.max_steps)
    return play(collector, *how, keep=keep, mixes=trial.mixes, contexts=trial.contexts), waves


class Player:
    """Plays one trial at a time: in a worker if there is one, else here when its result is asked for."""

    def __init__(self, policy: Policy, source: EnvSource, copies: int) -> None:
        self._recipe = (policy, for_evaluation(source, policy), copies)
        self._local: Evaluator | None = None
        self._worker: Worker | None = None
        self._job: Future | None = None

    def move_to_worker(self, stock: bool, timeout: float) -> None:
        self._worker, self._timeout = Worker(*self._recipe, stock), timeout

    def begin(self, trial: Trial) -> None:
        self._trial, self._began = trial, time.monotonic()
        self._job = self._worker.submit(_play, trial) if self._worker else None

    @property
    def busy(self) -> bool:
        """Whether `finish` should be put off."""
        if self._job is None or self._worker is None:
            return False
        return not self._job.done() and self._left() > 0

    def _left(self) -> float:
        return max(self._timeout - (time.monotonic() - self._began), 0)

    def finish(self) -> tuple[list[Episode], list[Rollout]]:
        """The episodes, and the experience if it was asked for."""
        if self._worker is not None and self._job is not None:
            try:
                return self._worker.result(self._job, self._left())
            except WorkerLost:
                notices.warning(
                    "The evaluation process died or took longer than --runners.timeout, so evaluation goes "
                    "on between rounds."
                )
                worker, self._worker = self._worker, None
                worker.close(kill=True)
        self._local = self._local or Evaluator(*self._recipe)
        return _play(self._local.collector, self._trial)

    def close(self) -> None:
        if self._worker is not None:
            self._worker.close(kill=self.busy)
        if self._local is not None:
            self._local.close()
