"""An environment as one stream that is never reset."""

from typing import Any

import numpy as np

from lightning_rl.envs.reading import END_REASON, EnvironmentFault
from lightning_rl.envs.restorable import DescribedTask, RestorableEnv
from lightning_rl.envs.seeding import derive_seed
from lightning_rl.envs.tasks import Task, TaskMix

#: The end reason of a stretch of steps that stands in for an episode in the statistics.
WINDOW = "lifelong_window"
STEPS_PER_CHUNK = 1000


class LifelongEnv(RestorableEnv):
    """Ignores truncation. Every `window` steps it reports an end, and takes on new parameters in place.

    Its whole life is recorded, as arrays, since a resume must replay it.
    """

    def __init__(self, *args: Any, window: int, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.window = window
        #: While restoring: the changes to make again.
        self._script: dict[int, DescribedTask | None] | None = None

    def assign(self, mix: TaskMix) -> None:
        self._mix = mix  # There is no episode to abandon.

    def _begin(self, task: tuple[int, Task] | None) -> tuple[Any, dict[str, Any]]:
        self._steps, self._chunks = 0, list[list[np.ndarray]]()
        self._changes: dict[int, DescribedTask | None] = {}
        result = super()._begin(task)
        self._first_task = self._describe_task()
        return result

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observation, reward, terminated, _, kept = super().step(action)
        if terminated:
            raise EnvironmentFault("it terminated, and --data.lifelong needs an environment that never does")
        self._steps += 1
        if self._steps % STEPS_PER_CHUNK == 0:
            self._chunks.append(self._recorded_actions())
            self._actions = []
        if self._steps % self.window == 0:
            kept[END_REASON] = WINDOW
            self._drift()
        return observation, reward, False, False, kept

    def _drift(self) -> None:
        task = self._task
        if self._script is not None:
            task = self._read_task(self._script[self._steps]) if self._steps in self._script else task
        elif self._mix is not None:
            task = self._mix.draw(derive_seed(self._seed, self._episode, self._steps))
        if task != self._task:
            self._adopt(task)
            self._changes[self._steps] = self._describe_task()

    def snapshot(self) -> dict[str, Any]:
        chunks = [chunk for chunk in (*self._chunks, self._recorded_actions()) if chunk]
        actions = [np.concatenate(leaf) for leaf in zip(*chunks, strict=True)]
        return super().snapshot() | {
            "actions": actions,
            "task": self._first_task,
            "changes": dict(self._changes),
        }

    def restore(self) -> tuple[bool, tuple[np.ndarray, ...]]:
        self._script = self.saved["changes"]
        try:
            return super().restore()
        finally:
            self._script = None
