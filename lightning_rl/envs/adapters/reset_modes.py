"""When a vector environment resets a copy whose episode has ended: as it declares, or as a trial shows.

A wrong guess fails silently: it drops each episode's first step, or learns from a step that never happened.
"""

import copy
import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space

from lightning_rl.envs.source import EnvSource
from lightning_rl.errors import ConfigError, in_brief, notice_once

#: Gymnasium's and rsl_rl's name, and the older one that ManiSkill keeps.
FINAL_KEYS = ("final_obs", "final_observation")
TRIAL_STEPS = 10_000


def final_key(info: Mapping[Any, Any]) -> str | None:
    return next((key for key in FINAL_KEYS if info.get(key) is not None), None)


def reset_mode(
    env: Any, source: EnvSource, action: gym.Space, count: int, convert: Callable[[Any], Any] = copy.copy
) -> AutoresetMode:
    """`action` is one copy's space, and `convert` gives a batch of arrays the form that `env` takes."""
    if source.autoreset is not None:
        return AutoresetMode[source.autoreset.upper()]
    if (declared := (getattr(env, "metadata", None) or {}).get("autoreset_mode")) is not None:
        return AutoresetMode(declared)
    try:
        found, evidence = _Trial(env, batch_space(action, count), convert).judge()
    except Exception as error:
        found, evidence = None, f"it raised {in_brief(error)}"
    if found is None:
        raise ConfigError(
            f"{source.name} does not declare when it resets a copy, and a trial could not tell: {evidence}. "
            'Set its metadata["autoreset_mode"], or pass --data.autoreset same_step, next_step or disabled.'
        )
    name = found.name.lower()
    notice_once(
        f"{source.name} declares no autoreset mode. A trial shows {name}: {evidence}. "
        f"--data.autoreset {name} skips the trial."
    )
    return found


class _Seen(NamedTuple):
    #: A row of numbers for each copy.
    obs: np.ndarray
    reward: np.ndarray
    done: np.ndarray
    has_final: bool


def _array(value: Any) -> np.ndarray:
    return np.array(value.numpy(force=True) if hasattr(value, "numpy") else value)


def _numbers(observation: Any) -> np.ndarray:
    if isinstance(observation, Mapping | tuple):
        parts = observation.values() if isinstance(observation, Mapping) else observation
        return np.concatenate(list(map(_numbers, parts)), 1)
    return (array := _array(observation)).reshape(len(array), -1)


class _Trial:
    """Random play up to the first episode's end, and one step more."""

    def __init__(self, env: Any, actions: gym.Space, convert: Callable[[Any], Any]) -> None:
        self._env, self._actions, self._convert = env, actions, convert

    def _start(self) -> None:
        self._actions.seed(0)
        self._env.reset(seed=0)

    def _step(self, other_action: int = 0, observe: bool = True) -> _Seen:
        if other_action:
            self._actions.seed(other_action)
        obs, reward, terminated, truncated, info = self._env.step(self._convert(self._actions.sample()))
        done = np.logical_or(_array(terminated), _array(truncated)).ravel()
        numbers = _numbers(obs) if observe or done.any() else done
        return _Seen(numbers, _array(reward).ravel(), done, final_key(info) is not None)

    def judge(self) -> tuple[AutoresetMode | None, str]:
        """The mode, or None; and the evidence."""
        self._start()
        first = last = self._step()
        for steps in itertools.count(1):
            if last.done.any():
                break
            if steps == TRIAL_STEPS:
                return None, f"no episode ended in {steps:,} steps"
            last = self._step(observe=False)
        ended, ages = last.done, getattr(getattr(self._env, "unwrapped", None), "episode_length_buf", None)
        if last.has_final:
            return AutoresetMode.SAME_STEP, "it gives final observations"
        if ages is not None and not _array(ages)[ended].any():
            return AutoresetMode.SAME_STEP, "a copy's age is 0 on the step that ends its episode"
        after = self._step()
        if after.done[ended].all():
            return None, "a copy that has ended ends again on the next step"
        if after.reward[ended].any():
            return AutoresetMode.SAME_STEP, "the step after an episode's end has a reward"
        if first.reward.all():
            return AutoresetMode.NEXT_STEP, "a first step has a reward, and the step after an end has none"
        return self._compare_actions(steps, first, last, after)

    def _compare_actions(
        self, steps: int, first: _Seen, last: _Seen, after: _Seen
    ) -> tuple[AutoresetMode | None, str]:
        """Rewards are sparse, so play the same again, and see whether the action after the end counts."""
        ended = last.done
        for other in range(1, 9):  # A few, since another draw may give the same choice.
            self._start()
            if not np.array_equal([self._step(observe=False) for _ in range(steps)][-1].obs, last.obs):
                return None, "its rewards are sparse, and a seed does not repeat"
            if not np.array_equal(self._step(other).obs[ended], after.obs[ended]):
                return AutoresetMode.SAME_STEP, "the action after an episode's end has an effect"
        for other in range(1, 9):
            self._start()
            if not np.array_equal(self._step(other).obs[ended], first.obs[ended]):
                return (
                    AutoresetMode.NEXT_STEP,
                    "a first action has an effect, and the one after an end has none",
                )
        return None, "its rewards are sparse, and a first action has no effect"
