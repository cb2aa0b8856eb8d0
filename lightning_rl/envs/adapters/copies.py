"""Batches of single environments, each inside an `RestorableEnv`."""

from collections.abc import Callable, Iterable
from typing import Any

import cloudpickle
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode
from gymnasium.vector.utils import iterate

from lightning_rl.backend.processes import die_with_parent, ignore_signals
from lightning_rl.envs.adapters.gymnasium import EnvBatch, Step
from lightning_rl.envs.adapters.workers import hush_workers, in_each, stop_workers
from lightning_rl.envs.reading import END_REASON, Arrays, check_values
from lightning_rl.envs.restorable import RestorableEnv
from lightning_rl.envs.tasks import TaskMix
from lightning_rl.spaces import Spaces


class Copies(EnvBatch):
    vector: Any
    takes_tasks = True

    def _call(self, method: str, *args: Any) -> Iterable[Any]:
        """A method of every adapter."""
        return self.vector.call(method, *args)

    def assign(self, tasks: TaskMix) -> None:
        self._call("assign", tasks)

    def _name(self, arrays: Any) -> Arrays:
        return dict(zip(self.spaces.fields, arrays, strict=True))

    def _join(self, copies: Any) -> Arrays:
        return self._name(map(np.array, zip(*copies, strict=True)))

    def _read(self, observation: Any, info: dict[str, Any], owed: bool = True) -> Arrays:
        return self._name(array.copy() for array in observation)

    def _read_final(self, info: dict[str, Any], index: Any) -> Arrays:
        return self._name(info["final_obs"][index])

    def state_dict(self) -> dict[str, Any]:
        return {"copies": list(self._call("snapshot")), "first": self.first}

    def _restore(self, saved: list[dict[str, Any]]) -> Iterable[Any]:
        self.vector.set_attr("saved", saved)
        return self._call("restore")

    def load_state_dict(self, state: dict[str, Any]) -> np.ndarray:
        exact, arrays = zip(*self._restore(state["copies"]), strict=True)
        self._adopt(self._join(arrays))
        cut = ~np.array(exact)
        self.first = state["first"] | cut
        return cut


class LocalCopies(Copies):
    """In this process. We step the copies ourselves: `SyncVectorEnv.step` adds half to CartPole's cost."""

    def _step_each(self, actions: Iterable[Any]) -> Iterable[Any]:
        envs = self.vector.envs
        return map(type(envs[0]).step, envs, actions)

    def _reset_where(self, ended: list[bool]) -> Iterable[Any]:
        """The new observations, and None for the other copies."""
        return (env.reset()[0] if done else None for env, done in zip(self.vector.envs, ended, strict=True))

    def _step(self, action: Any) -> Step:
        actions = action if type(action) is np.ndarray else iterate(self.vector.action_space, action)
        arrays, reward, terminated, truncated, infos = zip(*self._step_each(actions), strict=True)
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
            fresh = self._reset_where(self.first.tolist())
            obs = self._join(new or kept for new, kept in zip(fresh, arrays, strict=True))
        self._adopt(obs)
        return step


class SubprocessCopies(Copies):
    """One process each, in an `AsyncVectorEnv` of adapters."""

    def close(self) -> None:
        stop_workers(self.vector)


class AdoptedCopies(LocalCopies):
    """The user's own `AsyncVectorEnv`. Each worker is given an adapter, around the copy that it has."""

    def __init__(self, vector: AsyncVectorEnv, spaces: Spaces, adapt: Callable[..., RestorableEnv]) -> None:
        hush_workers()
        super().__init__(vector, spaces)
        self.mode, self.steps_every_copy = AutoresetMode.SAME_STEP, True
        vector.set_attr("lightning_rl_place", list(range(vector.num_envs)))
        in_each(vector, _adopt, cloudpickle.dumps(adapt))

    def _call(self, method: str, *args: Any) -> Iterable[Any]:
        return in_each(self.vector, _call, method, *args)

    def _begin(self, seed: int) -> Arrays:
        return self._join(in_each(self.vector, _reset, seed))

    def _step_each(self, actions: Iterable[Any]) -> Iterable[Any]:
        return in_each(self.vector, _step, list(actions))

    def _reset_where(self, ended: list[bool]) -> Iterable[Any]:
        return in_each(self.vector, _reset_if, ended)

    def _restore(self, saved: list[dict[str, Any]]) -> Iterable[Any]:
        return in_each(self.vector, _restore, saved)

    def close(self) -> None:
        stop_workers(self.vector)


# The rest runs in an adopted worker, each of which picks its own from a list of values.

_adapter: RestorableEnv
_place: int


def _adopt(env: Any, adapt: bytes) -> None:
    global _adapter, _place
    ignore_signals()
    die_with_parent()
    _adapter, _place = cloudpickle.loads(adapt)(env), env.get_wrapper_attr("lightning_rl_place")


def _call(env: Any, method: str, *args: Any) -> Any:
    return getattr(_adapter, method)(*args)


def _reset(env: Any, seed: int) -> Any:
    return _adapter.reset(seed=seed + _place)[0]  # As a vector environment seeds its copies.


def _step(env: Any, actions: list[Any]) -> Any:
    return _adapter.step(actions[_place])


def _reset_if(env: Any, ended: list[bool]) -> Any:
    return _adapter.reset()[0] if ended[_place] else None


def _restore(env: Any, saved: list[dict[str, Any]]) -> Any:
    _adapter.saved = saved[_place]
    return _adapter.restore()
