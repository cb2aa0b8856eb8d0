"""Choosing each episode's task."""

import statistics
from collections import deque
from typing import Annotated, Any, Literal

from lightning.pytorch import LightningModule, Trainer

from lightning_rl.config.schema import Count, Finite, Positive, Proportion, Requires, UsedWith
from lightning_rl.core.batches import Round
from lightning_rl.core.callback import RunCallback
from lightning_rl.core.run import Run, run_of
from lightning_rl.data.online import collecting
from lightning_rl.errors import ConfigError
from lightning_rl.features.tasks.scores import chances, slope

OPTION = "--curriculum.teacher"
Teacher = Literal["slope", "uniform", "hardest", "ordered"]


class Curriculum(RunCallback):
    """Sets the probability that a training episode draws each task, after every round.

    Args:
        teacher: How tasks are chosen. `slope` favours the task whose return is changing fastest (Matiisen et
            al., arXiv 1707.00183). `uniform` draws all alike. `hardest` trains only on --eval.task, or else
            on the last task. `ordered` goes down the list as each task passes its threshold.
        window: The number of steps, counted back from a task's last episode, over which the slope of its
            return is fitted. Keep it well below the time that one task takes to learn.
        epsilon: The probability of a uniformly random task.
        temperature: Choose tasks by a softmax of their slopes with this temperature, in units of return per
            `window`. Default: choose the largest slope.
        absolute: Use the absolute value of the slope, so that a task which is being forgotten comes back.
        threshold: The mean training return at which a task with no `solved_at` is passed. Default: each
            task's `solved_at`.
        episodes: The number of a task's latest episodes whose mean must reach the threshold.
    """

    def __init__(
        self,
        teacher: Teacher = "slope",
        window: Count = 10_000,
        epsilon: Annotated[Proportion, UsedWith("teacher", "slope")] = 0.1,
        temperature: Annotated[Positive | None, Requires("teacher", "slope")] = None,
        absolute: Annotated[bool, UsedWith("teacher", "slope")] = True,
        threshold: Annotated[Finite | None, Requires("teacher", "ordered")] = None,
        episodes: Annotated[Count, UsedWith("teacher", "ordered")] = 25,
    ) -> None:
        self.take_options(Curriculum, "curriculum", locals())
        self.teacher, self.window, self.epsilon, self.temperature = teacher, window, epsilon, temperature
        self.absolute, self.threshold, self.episodes = absolute, threshold, episodes

    def join(self, run: Run) -> None:
        self._tasks = collecting(run, OPTION).claim_tasks(OPTION)
        run.add_ons.add("curriculum")
        lacking = [task.name for task in self._tasks[:-1] if task.solved_at is None]
        if self.teacher == "ordered" and self.threshold is None and lacking:
            raise ConfigError(f"Task {lacking[0]} needs a solved_at, or pass --curriculum.threshold.")
        #: Each task's latest (step, return) points.
        self._points: list[deque[tuple[int, float]]] = [deque() for _ in self._tasks]
        #: For `ordered`: the present task, and its latest returns.
        self._stage, self._returns = 0, deque[float](maxlen=self.episodes)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._gains = [self._gain(points) for points in self._points]
        self._teach(run_of(trainer))

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: object, batch: Round, *args: object
    ) -> None:
        run = run_of(trainer)
        if batch.episodes:
            self._take_in(batch, run.clock.env_steps)
            self._teach(run)
        for task, gain, chance in zip(self._tasks, self._gains, self._chances, strict=True):
            run.algorithm.meter.add({f"task/{task.name}/chance": chance})
            if gain is not None:
                run.algorithm.meter.add({f"task/{task.name}/slope": gain})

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

    def _teach(self, run: Run) -> None:
        count = len(self._tasks)
        if self.teacher == "slope":
            gains = [abs(gain) if gain and self.absolute else gain for gain in self._gains]
            self._chances = chances(gains, self.epsilon, self.temperature)
        elif self.teacher == "uniform":
            self._chances = [1 / count] * count
        else:
            target = run.evaluation.target if run.evaluation else None
            hardest = count - 1 if target is None else target
            chosen = self._stage if self.teacher == "ordered" else hardest
            self._chances = [float(task == chosen) for task in range(count)]
        collecting(run, OPTION).set_tasks(weights=self._chances)

    def state_dict(self) -> dict[str, Any]:
        return {"points": list(map(list, self._points)), "stage": self._stage, "returns": list(self._returns)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._points, self._stage = list(map(deque, state_dict["points"])), state_dict["stage"]
        self._returns.extend(state_dict["returns"])
