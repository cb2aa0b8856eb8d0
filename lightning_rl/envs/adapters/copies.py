"""Batches of single Gymnasium environments, each inside a `RestorableEnv`."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import cloudpickle
import numpy as np
from gymnasium.vector import AsyncVectorEnv
from gymnasium.vector.utils import iterate

from lightning_rl.backend.processes import become_helper
from lightning_rl.envs.adapters.autoreset import VectorStepping
from lightning_rl.envs.adapters.gymnasium import GymnasiumBatch
from lightning_rl.envs.adapters.workers import hush_workers, in_each, stop_workers
from lightning_rl.envs.batch import Restored, Step
from lightning_rl.envs.infos import join_reports
from lightning_rl.envs.reading import Arrays
from lightning_rl.envs.restorable import RestorableEnv
from lightning_rl.envs.tasks import TaskMix
from lightning_rl.spaces import Spaces


class Copies(GymnasiumBatch):
    vector: Any
    takes_tasks = True

    def _call(self, method: str, *args: object) -> Iterable[Any]:
        """A method of every copy."""
        return self.vector.call(method, *args)

    def assign(self, tasks: TaskMix) -> None:
        self._call("assign", tasks)

    def _begin(self, seed: int) -> Arrays:
        return self._name(map(np.copy, self.vector.reset(seed=seed)[0]))

    def _name(self, arrays: Iterable[np.ndarray]) -> Arrays:
        return dict(zip(self.spaces.fields, arrays, strict=True))

    def _join(self, copies: Iterable[Sequence[np.ndarray]]) -> Arrays:
        leaves = zip(*copies, strict=True)
        return {name: np.array(next(leaves)) for name in self.spaces.fields}

    def state_dict(self) -> dict[str, Any]:
        return {"copies": list(self._call("snapshot")), "first": self._first}

    def _restore(self, saved: list[dict[str, Any]]) -> Iterable[Any]:
        self.vector.set_attr("saved", saved)
        return self._call("restore")

    def load_state_dict(self, state: dict[str, Any]) -> Restored:
        exact, arrays = zip(*self._restore(state["copies"]), strict=True)
        self._first = state["first"] | (lost := ~np.array(exact))
        return Restored(
            self._checked(self._join(arrays)), self._tensor(self._first), lost.nonzero()[0].tolist()
        )


class LocalCopies(Copies):
    """In this process. We step the copies ourselves: `SyncVectorEnv.step` adds half to CartPole's cost."""

    def _step_each(self, actions: Iterable[Any]) -> Iterable[Any]:
        envs = self.vector.envs
        return map(type(envs[0]).step, envs, actions)

    def _reset_where(self, ended: list[bool]) -> Iterable[Any]:
        """The new observations, and None for the other copies."""
        return (env.reset()[0] if done else None for env, done in zip(self.vector.envs, ended, strict=True))

    def _advance(self, action: Any) -> Step[np.ndarray]:
        actions = action if type(action) is np.ndarray else iterate(self.vector.action_space, action)
        arrays, rewards, ends, cuts, infos = zip(*self._step_each(actions), strict=True)
        obs = next_obs = self._join(arrays)
        logs, reasons = join_reports(infos) if any(infos) else ({}, {})
        terminated = truncated = done = self._none
        if True in ends or True in cuts:
            terminated, truncated = np.array(ends), np.array(cuts)
            done = terminated | truncated
            fresh = self._reset_where(done.tolist())
            obs = self._join(new or kept for new, kept in zip(fresh, arrays, strict=True))
        return Step(next_obs, np.array(rewards), terminated, truncated, self._all, obs, done, logs, reasons)


class SubprocessCopies(Copies, VectorStepping):
    """One process each, in an `AsyncVectorEnv`, whose shared memory carries the observations."""

    def _read(self, observation: Any, info: dict[str, Any], owed: bool = True) -> Arrays:
        return self._name(map(np.copy, observation))

    def _read_final(self, info: dict[str, Any], index: int) -> Arrays:
        return self._name(info["final_obs"][index])

    def close(self) -> None:
        stop_workers(self.vector)


class AdoptedCopies(LocalCopies):
    """The user's own `AsyncVectorEnv`. Each worker's copy is put in a `RestorableEnv` where it is."""

    def __init__(self, vector: AsyncVectorEnv, spaces: Spaces, adapt: Callable[..., RestorableEnv]) -> None:
        hush_workers()
        super().__init__(vector, spaces)
        vector.set_attr("lightning_rl_place", list(range(vector.num_envs)))
        in_each(vector, _adopt, cloudpickle.dumps(adapt))

    def _call(self, method: str, *args: object) -> Iterable[Any]:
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

_copy: RestorableEnv
_place: int


def _adopt(env: Any, adapt: bytes) -> None:
    global _copy, _place
    become_helper()
    _copy, _place = cloudpickle.loads(adapt)(env), env.get_wrapper_attr("lightning_rl_place")


def _call(env: Any, method: str, *args: Any) -> Any:
    return getattr(_copy, method)(*args)


def _reset(env: Any, seed: int) -> Any:
    return _copy.reset(seed=seed + _place)[0]  # As a vector environment seeds its copies.


def _step(env: Any, actions: list[Any]) -> Any:
    return _copy.step(actions[_place])


def _reset_if(env: Any, ended: list[bool]) -> Any:
    return _copy.reset()[0] if ended[_place] else None


def _restore(env: Any, saved: list[dict[str, Any]]) -> Any:
    _copy.saved = saved[_place]
    return _copy.restore()
