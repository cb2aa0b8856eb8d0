"""Stopping when the task is solved."""

import statistics
from collections import deque
from typing import Annotated, Any, Literal

from lightning.pytorch import LightningModule, Trainer

from lightning_rl.config.schema import Count, Finite, UsedWith, note_unused
from lightning_rl.core.batches import Round
from lightning_rl.core.callback import RunCallback
from lightning_rl.core.run import EvaluationResult, Run, Score, run_of
from lightning_rl.errors import ConfigError


class SolvedAt(RunCallback):
    """Stops the run once recent training episodes reach a target score and an evaluation confirms it.

    Args:
        at: The mean return, or the success rate, at which the run counts as solved. Default: no target.
        window: The number of latest training episodes whose mean must reach the target.
        by: What decides. With `evaluation`, the periodic evaluations alone do, which suits runs where
            exploration holds training returns down. With a data set, they always do.
        retain: With tasks, the score that the tasks trained so far must also reach in the confirming
            evaluation. Outside a sequence, it covers all tasks. Default: no such condition.
        retain_by: Whether the worst of those tasks or their mean must reach `retain`. A mean can hide a
            forgotten task.
        retain_clip: Cap each task's score at this first, so that one task cannot make up for another. It
            needs a `retain` that is no higher. Default: no cap.
        metric: The score that `at`, `retain` and a task's `solved_at` refer to. Default: --eval.metric, else
            `return`.
    """

    def __init__(
        self,
        at: Finite | None = None,
        window: Annotated[Count, UsedWith("by", "training")] = 25,
        by: Literal["training", "evaluation"] = "training",
        retain: Finite | None = None,
        retain_by: Annotated[Literal["worst", "mean"], UsedWith("retain")] = "worst",
        retain_clip: Finite | None = None,
        metric: Score | None = None,
    ) -> None:
        self.take_options(SolvedAt, "solved", locals())
        if retain_clip is not None and (retain is None or retain_clip < retain):
            raise ConfigError("--solved.retain_clip needs a --solved.retain that is no higher.")
        self.at, self.window, self.by, self.metric = at, window, by, metric
        self.retain, self.retain_by, self.retain_clip = retain, retain_by, retain_clip
        self._returns: deque[float] = deque(maxlen=window)

    def join(self, run: Run) -> None:
        self._clock, self._tasks, run.criterion = run.clock, run.tasks, self
        self._by_evaluation = self.by == "evaluation" or run.clock.offline
        self._returns.clear()
        self._wait = 0
        #: The present task of a sequence.
        self._stage: int | None = None
        #: The evaluations that ended in this round.
        self._results: list[EvaluationResult] = []
        run.evaluated.subscribe(self._results.append)
        self.has_goal = self.at is not None or any(task.solved_at is not None for task in self._tasks)
        if not self.has_goal:
            note_unused(SolvedAt, "solved", "without a --solved.at", window=self.window)
        if self.has_goal and run.data.source is None:
            raise ConfigError(
                "--solved.at is a return, so it needs a policy that is evaluated in a --data.env."
            )
        if self.retain is not None and not (self._tasks and self.has_goal):
            raise ConfigError("--solved.retain needs --data.tasks, and --solved.at or a task's solved_at.")

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        run = run_of(trainer)
        self._measure = self.metric or (run.evaluation.ranked_by if run.evaluation else "return")
        if not self.has_goal:
            return
        if self._measure == "success_rate":
            run.needs_success = True
            if self.at is not None and not 0 < self.at <= 1:
                raise ConfigError(
                    f"--solved.at is a success rate here, so above 0 and at most 1, not {self.at:g}."
                )
        if run.evaluation is None:
            raise ConfigError("SolvedAt needs an Evaluation callback; Evaluation(every=0) only confirms.")
        if self._by_evaluation and not run.evaluation.cadence.enabled:
            raise ConfigError("--solved.by evaluation needs evaluations, and --eval.every is 0.")
        target = run.evaluation.target
        judged = self.at is not None or (target is not None and self._tasks[target].solved_at is not None)
        if not judged and not run.tasks_claimed_by:
            raise ConfigError(
                "A task's solved_at counts in a sequence, in an ordered curriculum, or as --eval.task. "
                "To require a return of every task, use --solved.at with --solved.retain."
            )

    def follow(self, task: int) -> None:
        if self._stage not in (None, task):
            self._returns.clear()
            self._wait = 0
        self._stage = task

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *args: object) -> None:
        self._results.clear()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: object, batch: Round, *args: object
    ) -> None:
        if self._stage is None and self.passes(run_of(trainer), batch):
            self._clock.solved_at_step = self._clock.step
            trainer.should_stop = True

    def passes(self, run: Run, batch: Round) -> bool:
        evaluation = run.evaluation
        task = evaluation.target if self._stage is None and evaluation else self._stage
        episodes, succeeding = (
            (x for x in batch.episodes if task in (None, x.task)),
            self._measure != "return",
        )
        returns = [episode.success or 0.0 if succeeding else episode.total_reward for episode in episodes]
        self._returns.extend(returns)
        self._wait -= len(returns)
        own = None if task is None else self._tasks[task].solved_at
        threshold = self.at if own is None else own
        if threshold is None or evaluation is None:
            return False

        def good(result: EvaluationResult) -> bool:
            scores = [result.metrics[f"task/{x.name}/eval_{self._measure}"] for x in self._tasks]
            score = result.metrics[f"eval/{self._measure}"] if task is None else scores[task]
            return score >= threshold and self._retains(scores)

        if self._by_evaluation or evaluation.cuts_episodes:
            evaluation.poll(run)
            if not any(map(good, self._results)):
                return False
        elif (
            self._wait > 0 or len(self._returns) < self.window or statistics.fmean(self._returns) < threshold
        ):
            return False
        # Asking again every round would be slow, and would pass by luck in the end.
        self._wait = max(self.window // 5, 1)
        return good(evaluation.evaluate(run))  # Of these weights, not older ones.

    def _retains(self, scores: list[float]) -> bool:
        if self.retain is None:
            return True
        so_far = scores if self._stage is None else scores[: self._stage + 1]
        if self.retain_clip is not None:
            so_far = [min(score, self.retain_clip) for score in so_far]
        return (min(so_far) if self.retain_by == "worst" else statistics.fmean(so_far)) >= self.retain

    def _goal(self) -> list[Any]:
        return [
            self.at,
            self.window,
            self.by,
            self.retain,
            self.retain_by,
            self.retain_clip,
            *filter(None, [self.metric]),
        ]

    def state_dict(self) -> dict[str, Any]:
        return {"returns": list(self._returns), "wait": self._wait, "goal": self._goal()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._returns.extend(state_dict["returns"])
        self._wait = state_dict["wait"]
        if state_dict["goal"] != self._goal():
            self._clock.solved_at_step = None  # Solved by another standard.
