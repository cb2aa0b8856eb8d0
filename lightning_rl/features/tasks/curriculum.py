"""Choosing each episode's task."""

import statistics
from collections import deque
from typing import Any, Literal

from lightning.pytorch import Callback, Trainer

from lightning_rl.callbacks.evaluation import find_evaluation
from lightning_rl.core.batches import Round
from lightning_rl.errors import ConfigError, at_least, between, idle, one_of, positive
from lightning_rl.features.tasks.scores import chances, slope

Teacher = Literal["slope", "uniform", "hardest", "ordered"]


class Curriculum(Callback):
    """Sets the chance of each of the datamodule's tasks, after every round.

    Args:
        teacher: `slope` favours the task whose return is changing fastest (Matiisen et al., arXiv
            1707.00183). The baselines are `uniform`; `hardest`, which trains only on --eval.task or else the
            last task; and `ordered`, which goes down the list as each task passes its threshold.
        window: The steps, back from a task's last episode, over which its slope is fitted.
        epsilon: The chance of a uniformly random task.
        temperature: Choose by a softmax of the slopes, in return per window, instead of the largest.
        absolute: Count a falling return too, so that a task being forgotten comes back.
        threshold: For `ordered`, the mean training return that passes a task with no `solved_at`.
        episodes: For `ordered`, how many of its latest episodes are averaged.
    """

    def __init__(
        self,
        teacher: Teacher = "slope",
        window: int = 10_000,
        epsilon: float = 0.1,
        temperature: float | None = None,
        absolute: bool = True,
        threshold: float | None = None,
        episodes: int = 25,
    ) -> None:
        one_of(("slope", "uniform", "hardest", "ordered"), "curriculum", teacher=teacher)
        at_least(1, "curriculum", window=window, episodes=episodes)
        between(0, 1, "curriculum", epsilon=epsilon)
        between(-1e30, 1e30, "curriculum", threshold=threshold)
        positive("curriculum", temperature=temperature)
        if temperature is not None and teacher != "slope":
            raise ConfigError("--curriculum.temperature needs --curriculum.teacher slope.")
        if threshold is not None and teacher != "ordered":
            raise ConfigError("--curriculum.threshold needs --curriculum.teacher ordered.")
        if teacher != "slope":
            reason = "without --curriculum.teacher slope"
            idle(Curriculum, "curriculum", reason, epsilon=epsilon, absolute=absolute)
        if teacher != "ordered":
            idle(Curriculum, "curriculum", "without --curriculum.teacher ordered", episodes=episodes)
        self.teacher, self.window, self.epsilon, self.temperature = teacher, window, epsilon, temperature
        self.absolute, self.threshold, self.episodes = absolute, threshold, episodes

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._tasks = trainer.datamodule.claim_tasks("--curriculum.teacher")
        lacking = [task.name for task in self._tasks[:-1] if task.solved_at is None]
        if self.teacher == "ordered" and self.threshold is None and lacking:
            raise ConfigError(f"Task {lacking[0]} needs a solved_at, or pass --curriculum.threshold.")
        #: Each task's latest (step, return) points.
        self._points: list[deque[tuple[int, float]]] = [deque() for _ in self._tasks]
        #: For `ordered`: the present task, and its latest returns.
        self._stage, self._returns = 0, deque[float](maxlen=self.episodes)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        evaluation = find_evaluation(trainer)
        self._target = evaluation.target if evaluation else None
        self._gains = [self._gain(points) for points in self._points]
        self._teach(trainer)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Round, *args: Any
    ) -> None:
        if batch.episodes:
            self._take_in(batch, pl_module.clock.env_steps)
            self._teach(trainer)
        for task, gain, chance in zip(self._tasks, self._gains, self._chances, strict=True):
            pl_module.meter.add({f"task/{task.name}/chance": chance})
            if gain is not None:
                pl_module.meter.add({f"task/{task.name}/slope": gain})

    def _take_in(self, batch: Round, step: int) -> None:
        # By each episode's own stamp: it may have begun long before the chances last changed.
        ended = [(e.task, e.total_reward) for e in batch.episodes if e.task is not None]
        for task, total_reward in ended:
            self._points[task].append((step, total_reward))
            if task == self._stage:
                self._returns.append(total_reward)
        for task in {task for task, _ in ended}:
            points = self._points[task]
            # A rarely chosen task keeps its previous episode, however old.
            while points[0][0] < step - self.window and points[1][0] < step:
                points.popleft()
            self._gains[task] = self._gain(points)
        if (
            self.teacher == "ordered"
            and len(self._returns) == self.episodes
            and self._stage < len(self._tasks) - 1
        ):
            own = self._tasks[self._stage].solved_at
            threshold = self.threshold if own is None else own
            if threshold is not None and statistics.fmean(self._returns) >= threshold:
                self._stage += 1
                self._returns.clear()

    def _gain(self, points: deque[tuple[int, float]]) -> float | None:
        per_step = slope(points)
        return None if per_step is None else per_step * self.window

    def _teach(self, trainer: Any) -> None:
        count = len(self._tasks)
        if self.teacher == "slope":
            gains = [abs(gain) if gain and self.absolute else gain for gain in self._gains]
            self._chances = chances(gains, self.epsilon, self.temperature)
        elif self.teacher == "uniform":
            self._chances = [1 / count] * count
        else:
            hardest = count - 1 if self._target is None else self._target
            chosen = self._stage if self.teacher == "ordered" else hardest
            self._chances = [float(task == chosen) for task in range(count)]
        trainer.datamodule.set_tasks(weights=self._chances)

    def state_dict(self) -> dict[str, Any]:
        return {"points": list(map(list, self._points)), "stage": self._stage, "returns": list(self._returns)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._points, self._stage = list(map(deque, state_dict["points"])), state_dict["stage"]
        self._returns.extend(state_dict["returns"])
