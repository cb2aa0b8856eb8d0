"""Stopping when the task is solved."""

import statistics
from collections import deque
from typing import Any, Literal

from lightning.pytorch import Callback, Trainer

from lightning_rl.callbacks.evaluation import Evaluation, find_evaluation
from lightning_rl.core.batches import Round
from lightning_rl.errors import ConfigError, at_least, between, idle, one_of


class SolvedAt(Callback):
    """Stops the run when a full window of training episodes reaches a return and an evaluation confirms it.

    Args:
        at: The mean return to reach.
        window: How many of the latest training episodes are averaged.
        by: With `evaluation`, periodic evaluations alone decide. Use it where exploration holds
            training returns down. Offline, they always do.
        retain: With tasks, the return that the tasks so far must also reach in that evaluation.
        retain_by: Whether the worst of them or their mean must. A mean can hide a lost task.
        retain_clip: Count no task's return above this, so that one cannot make up for another.
    """

    def __init__(
        self,
        at: float | None = None,
        window: int = 25,
        by: Literal["training", "evaluation"] = "training",
        retain: float | None = None,
        retain_by: Literal["worst", "mean"] = "worst",
        retain_clip: float | None = None,
    ) -> None:
        between(-1e30, 1e30, "solved", at=at, retain=retain, retain_clip=retain_clip)
        at_least(1, "solved", window=window)
        one_of(("training", "evaluation"), "solved", by=by)
        one_of(("worst", "mean"), "solved", retain_by=retain_by)
        if retain_clip is not None and (retain is None or retain_clip < retain):
            raise ConfigError("--solved.retain_clip needs a --solved.retain that is no higher.")
        if retain is None:
            idle(SolvedAt, "solved", "without --solved.retain", retain_by=retain_by)
        if by == "evaluation":
            idle(SolvedAt, "solved", "with --solved.by evaluation", window=window)
        self.at, self.window, self.by = at, window, by
        self.retain, self.retain_by, self.retain_clip = retain, retain_by, retain_clip
        self._returns: deque[float] = deque(maxlen=window)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._clock, self._tasks = trainer.datamodule.clock, trainer.datamodule.tasks
        self._by_evaluation = self.by == "evaluation" or self._clock.offline
        self._returns.clear()
        self._wait = 0
        #: The present task of a sequence.
        self._stage: int | None = None
        self._evaluation: Evaluation | None = find_evaluation(trainer)
        self._has_goal = self.at is not None or any(task.solved_at is not None for task in self._tasks)
        if not self._has_goal:
            idle(SolvedAt, "solved", "without a --solved.at", window=self.window)
        if self._has_goal and self._evaluation is None:
            raise ConfigError("SolvedAt needs an Evaluation callback; Evaluation(every=0) only confirms.")
        if self._has_goal and self._clock.offline and trainer.datamodule.source is None:
            raise ConfigError(
                "--solved.at is a return, so it needs a policy that is evaluated in a --data.env."
            )
        if self.retain is not None and not (self._tasks and self._has_goal):
            raise ConfigError("--solved.retain needs --data.tasks, and --solved.at or a task's solved_at.")

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        periodic = self._evaluation is not None and self._evaluation.cadence.enabled
        if self._has_goal and self._by_evaluation and not periodic:
            raise ConfigError("--solved.by evaluation needs evaluations, and --eval.every is 0.")
        target = self._evaluation.target if self._evaluation else None
        judged = self.at is not None or (target is not None and self._tasks[target].solved_at is not None)
        if self._has_goal and not judged and not trainer.datamodule.tasks_claimed_by:
            raise ConfigError(
                "A task's solved_at counts in a sequence, in an ordered curriculum, or as --eval.task. "
                "To require a return of every task, use --solved.at with --solved.retain."
            )

    def follow(self, task: int) -> None:
        """Judge this task of a sequence, and leave it to the caller of `passes` to act on that."""
        if self._stage not in (None, task):
            self._returns.clear()
            self._wait = 0
        self._stage = task

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Round, *args: Any
    ) -> None:
        if self._stage is None and self.passes(pl_module, batch):
            self._clock.solved_at_step = self._clock.step
            trainer.should_stop = True

    def passes(self, algorithm: Any, batch: Round) -> bool:
        """Take in a round, and say whether the present policy solves the task."""
        evaluation = self._evaluation
        task = evaluation.target if self._stage is None and evaluation else self._stage
        returns = [episode.total_reward for episode in batch.episodes if task in (None, episode.task)]
        self._returns.extend(returns)
        self._wait -= len(returns)
        own = None if task is None else self._tasks[task].solved_at
        threshold = self.at if own is None else own
        if threshold is None or evaluation is None:
            return False

        def good(score: float, scores: list[float]) -> bool:
            return (score if task is None else scores[task]) >= threshold and self._retains(scores)

        if self._by_evaluation:
            evaluation.poll(algorithm)
            if not any(good(result.score, result.scores) for result in evaluation.results):
                return False
        elif (
            self._wait > 0 or len(self._returns) < self.window or statistics.fmean(self._returns) < threshold
        ):
            return False
        # Asking again every round would be slow, and would pass by luck in the end.
        self._wait = max(self.window // 5, 1)
        return good(evaluation.evaluate(algorithm), evaluation.scores)  # Of these weights, not older ones.

    def _retains(self, scores: list[float]) -> bool:
        if self.retain is None:
            return True
        so_far = scores if self._stage is None else scores[: self._stage + 1]
        if self.retain_clip is not None:
            so_far = [min(score, self.retain_clip) for score in so_far]
        return (min(so_far) if self.retain_by == "worst" else statistics.fmean(so_far)) >= self.retain

    def _goal(self) -> list[Any]:
        return [self.at, self.window, self.by, self.retain, self.retain_by, self.retain_clip]

    def state_dict(self) -> dict[str, Any]:
        return {"returns": list(self._returns), "wait": self._wait, "goal": self._goal()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._returns.extend(state_dict["returns"])
        self._wait = state_dict["wait"]
        if state_dict["goal"] != self._goal():
            self._clock.solved_at_step = None  # Solved by another standard.
