"""Turning an environment into a task's, and back, from one episode to the next."""

import copy
import functools
import numbers
import random
from collections.abc import Callable, Sequence, Set
from typing import Any

import gymnasium as gym
import numpy as np

from lightning_rl.envs.tasks import TASK_KEY, Task, TaskMix
from lightning_rl.errors import ConfigError, suggest
from lightning_rl.spaces import Layout


class ShowTask(gym.ObservationWrapper):
    """Adds the task's place in the list to the observation, which becomes a dict if it is not one."""

    def __init__(self, env: gym.Env, count: int) -> None:
        super().__init__(env)
        inner, self.place = env.observation_space, 0
        self._nest = not isinstance(inner, gym.spaces.Dict)
        parts = dict(inner.spaces) if isinstance(inner, gym.spaces.Dict) else {"observation": inner}
        if TASK_KEY in parts:
            raise ConfigError(f"--data.task_id would replace the observation's own '{TASK_KEY}'.")
        self.observation_space = gym.spaces.Dict(parts | {TASK_KEY: gym.spaces.Discrete(count)})

    def observation(self, observation: Any) -> dict[str, Any]:
        return {**({"observation": observation} if self._nest else observation), TASK_KEY: self.place}


class Variants:
    """One copy's environments: the run's own, and one more for each task that needs its own built."""

    def __init__(self, env: gym.Env, make: Callable[[Task], gym.Env] | None) -> None:
        self._built, self._make = {"": env}, make
        self._nominal: list[tuple[object, str, object]] = []

    def select(self, task: Task, others: Sequence[Task] = ()) -> gym.Env:
        """The environment for a task, with the last task's changes undone. Those of `others` stay open."""
        while self._nominal:
            _assign(*self._nominal.pop())
        if len(self._built) > 1:
            self.close_extras({kept.build for kept in (task, *others)})
        if task.build not in self._built:
            self._built[task.build] = self._build(task)
        env = self._built[task.build]
        for changes, scaling in ((task.set, False), (task.scale, True)):
            for path, value in changes.items():
                try:
                    *parents, name = path.split(".")
                    owner = functools.reduce(_attribute, parents, env.unwrapped)
                    nominal = copy.copy(_attribute(owner, name))
                    changed = _scaled(nominal, value) if scaling else _checked(nominal, copy.deepcopy(value))
                    _assign(owner, name, changed)
                except (AttributeError, TypeError, ValueError) as error:
                    raise ConfigError(f"Task {task.name} cannot change {path}: {error}") from error
                self._nominal.append((owner, name, nominal))
        return env

    def _build(self, task: Task) -> gym.Env:
        assert self._make is not None
        env, own = self._make(task), self._built[""]
        if not (
            _alike(env.observation_space, own.observation_space) and env.action_space == own.action_space
        ):
            env.close()
            raise ConfigError(
                f"The tasks of a run share their spaces, but task {task.name} has {env.observation_space} "
                f"and {env.action_space}, not {own.observation_space} and {own.action_space}."
            )
        return env

    def close_extras(self, but: Set[str] = frozenset()) -> None:
        for key in self._built.keys() - {""} - but:
            self._built.pop(key).close()


def try_tasks(mix: TaskMix, make: Callable[[Task], gym.Env], tried: set[str]) -> None:
    """Refuse a bad task now, not hours later when it is first drawn. New values alone need no new try."""
    tasks = (mix.scaled(task, random.Random(0)) for task in mix.tasks)
    kinds = {repr((task.build, sorted(task.set), sorted(task.scale))): task for task in tasks}
    if untried := [kind for kind in kinds if kind not in tried]:
        with make(Task()) as env:
            variants = Variants(env, make)
            try:
                for kind in untried:
                    variants.select(kinds[kind])
            finally:
                variants.close_extras()
        tried.update(untried)


def _attribute(owner: object, name: str) -> Any:
    if name.startswith("__") or not hasattr(owner, name):  # A checkpoint's tasks may come from anyone.
        raise AttributeError(f"{type(owner).__name__} has no {name}.{suggest(name, dir(owner))}")
    return getattr(owner, name)


def _alike(a: gym.Space, b: gym.Space) -> bool:
    return {x.path: x.signature for x in Layout(a).leaves} == {x.path: x.signature for x in Layout(b).leaves}


def _scaled(nominal: Any, factor: Any) -> Any:
    product = np.multiply(nominal, factor)
    if np.asarray(nominal).dtype.kind in "iu" and (product == product.round()).all():
        product = product.astype(int)
    return _checked(nominal, tuple(product.tolist()) if isinstance(nominal, tuple) else product.tolist())


def _checked(nominal: Any, value: Any) -> Any:
    """The value, unless it would be silently stretched or rounded, or is of another kind altogether."""
    if isinstance(nominal, np.ndarray):
        if np.shape(value) != nominal.shape or (nominal.dtype.kind != "f" and np.any(np.mod(value, 1))):
            raise ValueError(
                f"it is an array of {nominal.dtype} with shape {nominal.shape}, and {value} is not"
            )
    elif isinstance(value, dict) and not isinstance(nominal, dict | None):
        raise ValueError("write the whole path with dots, as in model.opt.timestep")
    elif isinstance(nominal, numbers.Real) and not isinstance(value, numbers.Real | None):
        raise ValueError(f"it is a number, and {value!r} is not")
    return value


def _assign(owner: object, name: str, value: object) -> None:
    present = getattr(owner, name)
    if isinstance(present, np.ndarray):
        present[...] = value  # A simulator's arrays are views of its own memory.
    else:
        setattr(owner, name, value)
