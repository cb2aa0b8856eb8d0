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
#: To reach an episode's end; and after it, to reach a time limit.
TRIAL_STEPS, FURTHER_STEPS = 10_000, 1_000
ENDS_AGAIN = "a copy that has ended ends again on the next step"


def final_key(info: Mapping[Any, Any]) -> str | None:
    return next((key for key in FINAL_KEYS if info.get(key) is not None), None)


def reset_mode(
    env: Any, source: EnvSource, action: gym.Space, count: int, convert: Callable[[Any], Any] | None = None
) -> AutoresetMode:
    """`action` is one copy's space. `convert` makes tensors of a batch of arrays, if `env` takes those."""
    if source.autoreset is not None:
        return AutoresetMode[source.autoreset.upper()]
    if (declared := (getattr(env, "metadata", None) or {}).get("autoreset_mode")) is not None:
        return AutoresetMode(declared)
    try:
        found, evidence = _Trial(env, batch_space(action, count), convert or copy.copy).judge()
    except Exception as error:
        found, evidence = None, f"it raised {in_brief(error)}"
    if found is None:
        doubt = (
            f"{source.name} does not declare when it resets a copy, and a trial could not tell: {evidence}."
        )
        advice = (
            'Set its metadata["autoreset_mode"], or pass --data.autoreset same_step, next_step or disabled.'
        )
        if convert is not None or evidence == ENDS_AGAIN:
            raise ConfigError(f"{doubt} {advice}")
        # Release 0.1 took this for granted, and programs for which it was right must keep working.
        notice_once(f"{doubt} Gymnasium's default, next_step, is used, which may be wrong. {advice}")
        return AutoresetMode.NEXT_STEP
    name = found.name.lower()
    notice_once(
        f"{source.name} declares no autoreset mode. A trial shows {name}: {evidence}. "
        f"--data.autoreset {name} skips the trial."
    )
    return found


#: The mode, or None; and the evidence.
Verdict = tuple[AutoresetMode | None, str]


class _Seen(NamedTuple):
    #: A row of numbers for each copy.
    obs: np.ndarray
    reward: np.ndarray
    done: np.ndarray
    truncated: np.ndarray
    has_final: bool
    #: Each copy's `episode_length_buf`, if there is one.
    ages: np.ndarray | None


def _array(value: Any) -> np.ndarray:
    return np.array(value.numpy(force=True) if hasattr(value, "numpy") else value)


def _numbers(observation: Any) -> np.ndarray:
    if isinstance(observation, Mapping | tuple):
        parts = observation.values() if isinstance(observation, Mapping) else observation
        return np.concatenate(list(map(_numbers, parts)), 1)
    return (array := _array(observation)).reshape(len(array), -1)


class _Trial:
    """Random play up to the first episode's end, and what follows it."""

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
        cut, has_final = _array(truncated).ravel(), final_key(info) is not None
        return _Seen(numbers, _array(reward).ravel(), done, cut, has_final, self._ages())

    def _ages(self) -> np.ndarray | None:
        layers: tuple[Any, Any] = self._env, getattr(self._env, "unwrapped", None)
        return next((_array(x.episode_length_buf) for x in layers if hasattr(x, "episode_length_buf")), None)

    def judge(self) -> Verdict:
        self._start()
        ages_before = self._ages()
        first = last = self._step()
        for steps in itertools.count(1):
            if last.done.any():
                break
            if steps == TRIAL_STEPS:
                return None, f"no episode ended in {steps:,} steps"
            ages_before, last = last.ages, self._step(observe=False)
        if last.has_final:
            return AutoresetMode.SAME_STEP, "it gives final observations"
        ended, after = last.done, self._step()
        if ages_before is not None and last.ages is not None and after.ages is not None:
            return _by_ages(ages_before[ended], last.ages[ended], after.ages[ended])
        if first.reward.all() and not (after.reward[ended].any() or after.done[ended].any()):
            return AutoresetMode.NEXT_STEP, "a first step has a reward, and the step after an end has none"
        if self._ends_again(last, after):
            return None, ENDS_AGAIN
        found, evidence = self._compare_actions(steps, first, last, after)
        if found is None and after.reward[ended].any():
            return AutoresetMode.SAME_STEP, "the step after an episode's end has a reward"
        return found, evidence

    def _ends_again(self, last: _Seen, after: _Seen) -> bool:
        """A copy that nobody resets may leave its goal again, but it stays beyond its time limit."""
        for _ in range(FURTHER_STEPS):
            if (again := (last.done & after.done).any()) or last.truncated.any():
                return bool(again)
            last, after = after, self._step(observe=False)
        return False

    def _compare_actions(self, steps: int, first: _Seen, last: _Seen, after: _Seen) -> Verdict:
        """Play the same again, and see whether the action after the end counts."""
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


def _by_ages(before: np.ndarray, at_end: np.ndarray, after: np.ndarray) -> Verdict:
    """Of the copies that ended. A reset need not be to 0, since some simulators draw a new age."""
    if (at_end != before + 1).any():
        return AutoresetMode.SAME_STEP, "a copy's age starts anew on the step that ends its episode"
    if (after != at_end + 1).any():
        return AutoresetMode.NEXT_STEP, "a copy's age starts anew on the step after its episode's end"
    return AutoresetMode.DISABLED, "a copy's age goes on rising after its episode's end"
