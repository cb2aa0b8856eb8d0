"""The environment's own rewards, beneath the wrappers that change them for learning."""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any, ClassVar
from weakref import WeakValueDictionary

import gymnasium as gym
import numpy as np

from lightning_rl.envs.reading import LOG_PREFIX, Arrays
from lightning_rl.errors import notice_once

# These travel among the `log/…` values, which every kind of batch passes on.
#: What a step adds to the logged return, where that may not be its reward.
SCORE = f"{LOG_PREFIX}lightning_rl.score"
#: The innermost environment's reward, where a wrapper of unknown purpose may have changed it.
INNERMOST = f"{LOG_PREFIX}lightning_rl.innermost"

AnyEnv = gym.Env | gym.vector.VectorEnv
AnyWrapper = gym.Wrapper | gym.vector.VectorWrapper

NORMALIZERS = (gym.wrappers.NormalizeReward, gym.wrappers.vector.NormalizeReward)
REWARD_WRAPPERS = (gym.RewardWrapper, gym.vector.VectorRewardWrapper, *NORMALIZERS)
#: The attribute of a wrapper that the run's or a task's `wrappers` added.
LISTED = "lightning_rl_listed"
#: Gymnasium's and Stable-Baselines3's. Their author put them where the score is to be counted.
COUNTERS = ("RecordEpisodeStatistics", "Monitor")

BENEATH = (
    "Wrappers or transforms change this environment's rewards. The agent learns from the changed ones, and "
    "returns are logged from the environment's own. To log the changed ones, pass --data.raw_returns false."
)
CHANGED = (
    "A wrapper changes this environment's rewards, and the logged returns count the changed ones. For the "
    "environment's own, pass --data.raw_returns true; to keep these without this notice, false."
)


def wrappers_of(env: object) -> Iterator[AnyWrapper]:
    """Outermost first."""
    while isinstance(env, AnyWrapper):
        yield env
        env = env.env


def mark_listed(env: object, inner: object) -> None:
    for wrapper in itertools.takewhile(lambda layer: layer is not inner, wrappers_of(env)):
        vars(wrapper)[LISTED] = True


def may_change_rewards(wrapper: AnyWrapper) -> bool:
    known = type(wrapper).step.__module__.startswith(("gymnasium.", "lightning_rl."))
    return isinstance(wrapper, REWARD_WRAPPERS) or not known


class _Tap:
    """Sums the rewards of one environment.

    It listens at the class's `step`. A wrapper would hide the environment's attributes from the wrapper
    above, and a `step` of the instance would be copied with it, and then step the original.
    """

    _all: ClassVar["WeakValueDictionary[int, _Tap]"] = WeakValueDictionary()

    def __init__(self, env: AnyEnv) -> None:
        self._env, self._stepping, self._heard = env, False, False  # Kept, so that its id stays its own.
        self._total = np.zeros(env.num_envs if isinstance(env, gym.vector.VectorEnv) else ())
        if not isinstance(step := inspect.getattr_static(type(env), "step"), _TappedStep):
            type(env).step = _TappedStep(step)  # type: ignore[assignment, method-assign]

    @classmethod
    def on(cls, env: AnyEnv) -> "_Tap":
        return cls._all.setdefault(id(env), cls(env))

    def __call__(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._stepping:  # It steps itself, as for an opponent's move.
            return step(*args, **kwargs)
        self._stepping = self._heard = True
        try:
            result = step(*args, **kwargs)
        finally:
            self._stepping = False
        try:
            self._total += np.asarray(result[1], float).reshape(self._total.shape)
        except (TypeError, ValueError):  # It takes a wrapper to make one number of it.
            self._total += np.nan
        return result

    def take(self) -> Any:
        """NaN while the wrappers have never called this `step`."""
        total, self._total = self._total, np.zeros_like(self._total)
        return total[()] if self._heard else total + np.nan


class _TappedStep:
    """A class's `step`, which is unchanged but for the instances that have a tap."""

    def __init__(self, step: Callable[..., Any]) -> None:
        self._step = step

    def __get__(self, env: object, owner: type | None = None) -> Any:
        step, tap = self._step.__get__(env, owner), _Tap._all.get(id(env))
        return step if tap is None else functools.partial(tap, step)


class ScoreKeeper:
    """Listens beneath a single or vector environment's wrappers, as `--data.raw_returns` asks.

    By default that is beneath the innermost counter, normaliser or reward wrapper. A wrapper of another kind
    may be what defines the task, and so may a reward wrapper that the run or a task lists. Their rewards
    count, and a notice says so.
    """

    def __init__(self, env: AnyEnv, raw: bool | None) -> None:
        layers, self._taps = [] if raw is False else list(wrappers_of(env)), dict[str, _Tap]()
        defined = any(LISTED in vars(layer) and isinstance(layer, REWARD_WRAPPERS) for layer in layers)
        kinds = NORMALIZERS if defined else REWARD_WRAPPERS
        marks = (at for at, x in enumerate(layers, 1) if isinstance(x, kinds) or type(x).__name__ in COUNTERS)
        depth = len(layers) if raw else max(marks, default=0)
        if any(map(may_change_rewards, layers[:depth])):
            self._taps[SCORE] = _Tap.on(layers[depth - 1].env)
        if any(map(may_change_rewards, layers[depth:])):
            self._taps[INNERMOST] = _Tap.on(layers[-1].env)

    def __bool__(self) -> bool:
        return bool(self._taps)

    def take(self) -> dict[str, Any]:
        """The sums since the last call."""
        return {key: tap.take() for key, tap in self._taps.items()}


def take_scores(rewards: np.ndarray, valid: np.ndarray, logs: Arrays) -> np.ndarray:
    """What a rollout's steps add to the logged returns. Removes this module's entries from `logs`."""
    scores = rewards
    for key, notice in ((SCORE, BENEATH), (INNERMOST, CHANGED)):
        if key in logs:
            heard = np.where(np.isfinite(column := logs.pop(key)) & valid, column, scores)
            if not np.allclose(heard, scores, atol=1e-6):
                notice_once(notice)
                scores = heard if key == SCORE else scores
    return scores
