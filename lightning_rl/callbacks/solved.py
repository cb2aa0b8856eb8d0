"""Stopping when the task is solved."""

import statistics
from collections import deque
from typing import Any, Literal

from lightning.pytorch import Callback, Trainer

from lightning_rl.callbacks.evaluation import Evaluation, find_evaluation
from lightning_rl.core.batches import Round
from lightning_rl.errors import ConfigError, at_least, between, one_of


class SolvedAt(Callback):
    """Stops the run when a full window of training episodes reaches a return and an evaluation confirms it.

    Args:
        at: The mean return to reach.
        window: How many of the latest training episodes are averaged.
        by: With `evaluation`, periodic evaluations alone decide. Use it where exploration holds
            training returns down.
    """

    def __init__(
        self, at: float | None = None, window: int = 25, by: Literal["training", "evaluation"] = "training"
    ) -> None:
        between(-1e30, 1e30, "solved", at=at)
        at_least(1, "solved", window=window)
        one_of(("training", "evaluation"), "solved", by=by)
        self.at, self.window, self.by = at, window, by
        self._returns: deque[float] = deque(maxlen=window)
        self._wait = 0

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._clock = trainer.datamodule.clock
        self._returns.clear()
        self._wait = 0
        self._evaluation: Evaluation | None = find_evaluation(trainer)
        if self.at is not None and self._evaluation is None:
            raise ConfigError("SolvedAt needs an Evaluation callback; Evaluation(every=0) only confirms.")

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        periodic = self._evaluation is not None and self._evaluation.cadence.enabled
        if self.at is not None and self.by == "evaluation" and not periodic:
            raise ConfigError("--solved.by evaluation needs evaluations, and --eval.every is 0.")

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Round, *args: Any
    ) -> None:
        episodes = batch.episodes
        self._returns.extend(episode.total_reward for episode in episodes)
        self._wait -= len(episodes)
        if self.at is None or self._evaluation is None:
            return
        score = None
        if self.by == "evaluation":
            self._evaluation.poll(pl_module)
            if any(result.score >= self.at for result in self._evaluation.results):
                score = self._evaluation.evaluate(pl_module)  # Again, if the weights that passed were older.
        elif (
            self._wait <= 0
            and len(self._returns) == self.window
            and statistics.fmean(self._returns) >= self.at
        ):
            score = self._evaluation.evaluate(pl_module)
            # Asking again every round would be slow, and would pass by luck in the end.
            self._wait = max(self.window // 5, 1)
        if score is not None and score >= self.at:
            self._clock.solved_at_step = self._clock.env_steps
            trainer.should_stop = True

    def _goal(self) -> list[Any]:
        return [self.at, self.window, self.by]

    def state_dict(self) -> dict[str, Any]:
        return {"returns": list(self._returns), "wait": self._wait, "goal": self._goal()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._returns.extend(state_dict["returns"])
        self._wait = state_dict["wait"]
        if state_dict["goal"] != self._goal():
            self._clock.solved_at_step = None  # Solved by another standard.
