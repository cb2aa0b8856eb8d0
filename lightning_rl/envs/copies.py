"""Batches of single environments, each inside an `Adapter`."""

import contextlib
from typing import Any

import numpy as np
from gymnasium.vector.utils import iterate

from lightning_rl.envs.batch import EnvBatch, Step
from lightning_rl.envs.reading import END_REASON, Arrays, check_values
from lightning_rl.envs.tasks import TaskMix


class _Copies(EnvBatch):
    vector: Any
    takes_tasks = True

    def assign(self, tasks: TaskMix) -> None:
        self.vector.call("assign", tasks)

    def _name(self, arrays: Any) -> Arrays:
        return dict(zip(self.spaces.fields, arrays, strict=True))

    def _join(self, copies: Any) -> Arrays:
        return self._name(map(np.array, zip(*copies, strict=True)))

    def _read(self, observation: Any, info: dict[str, Any]) -> Arrays:
        return self._name(array.copy() for array in observation)

    def _read_final(self, info: dict[str, Any], index: Any) -> Arrays:
        return self._name(info["final_obs"][index])

    def state_dict(self) -> dict[str, Any]:
        return {"copies": list(self.vector.call("snapshot")), "first": self.first}

    def load_state_dict(self, state: dict[str, Any]) -> np.ndarray:
        self.vector.set_attr("saved", state["copies"])
        exact, arrays = zip(*self.vector.call("restore"), strict=True)
        self._adopt(self._join(arrays))
        cut = ~np.array(exact)
        self.first = state["first"] | cut
        return cut


class LocalCopies(_Copies):
    """In this process. We step the copies ourselves: `SyncVectorEnv.step` adds half to CartPole's cost."""

    def _step(self, action: Any) -> Step:
        envs = self.vector.envs
        actions = action if type(action) is np.ndarray else iterate(self.vector.action_space, action)
        arrays, reward, terminated, truncated, infos = zip(
            *map(type(envs[0]).step, envs, actions), strict=True
        )
        obs = next_obs = self._join(arrays)
        logs: Arrays = {}
        reasons = {}
        if any(infos):
            for index, info in enumerate(infos):
                for key, value in info.items():
                    if key == END_REASON:
                        reasons[index] = value
                    else:
                        logs.setdefault(key, np.full(self.num_envs, np.nan))[index] = value
        step = Step(
            next_obs, np.array(reward), np.array(terminated), np.array(truncated), self._all, logs, reasons
        )
        self.first = step.terminated | step.truncated
        if True in terminated or True in truncated:
            check_values(self.spaces, next_obs)
            ended = zip(envs, arrays, self.first.tolist(), strict=True)
            obs = self._join(env.reset()[0] if done else kept for env, kept, done in ended)
        self._adopt(obs)
        return step


class SubprocessCopies(_Copies):
    """One process each, in an `AsyncVectorEnv`."""

    def close(self) -> None:
        # Gymnasium's own close waits forever for a stuck worker, and fails on a dead one.
        for pipe in self.vector.parent_pipes:
            with contextlib.suppress(OSError, AttributeError):
                pipe.send(("close", None))
        for process in self.vector.processes:
            process.join(5)
            process.kill()
        self.vector.closed = True
