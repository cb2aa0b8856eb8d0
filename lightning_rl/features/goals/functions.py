"""Reading a Gymnasium goal environment."""

import contextlib
import copy
from collections.abc import Sequence
from typing import Any, cast

import gymnasium as gym
import numpy as np

from lightning_rl.envs.reading import fault_from
from lightning_rl.errors import ConfigError, TrainingError
from lightning_rl.features.goals.infos import InfoLayout, WatchedInfo
from lightning_rl.spaces import Leaf, Spaces
from lightning_rl.spaces.layout import DESIRED

#: Pairs of goals on which a function is tried. Prime, so that it is seldom a side of a goal too.
PROBES = 11
NAMES = ("compute_reward", "compute_terminated")
Infos = Sequence[dict[Any, Any]]


def find_leaf(spaces: Spaces, key: str) -> Leaf | None:
    return next((leaf for leaf in spaces.inputs if leaf.path == (key,)), None)


class GoalFunction:
    """An environment's `compute_…(achieved_goal, desired_goal, info)`, for batches of goals.

    Many take a batch and return one number for all of it. So it is called row by row, unless both ways
    agree on some examples.
    """

    def __init__(self, name: str, env: gym.Env, leaf: Leaf, info: dict[Any, Any]) -> None:
        self.name, self.function, self.dtype = name, env.get_wrapper_attr(name), leaf.dtype
        space = copy.deepcopy(cast(gym.spaces.Dict, env.observation_space)[DESIRED])
        space.seed(0)
        examples, infos = np.array([space.sample() for _ in range(PROBES)]), [info] * PROBES
        # Every other pair is a success.
        desired = examples.copy()
        desired[1::2] = np.roll(examples, 1, 0)[1::2]
        together = None
        with contextlib.suppress(Exception):
            together = self._together(examples, desired, infos)
        try:
            apart = self._apart(examples, desired, infos)
        except Exception as error:
            if together is None:
                raise ConfigError(
                    f"--goals.relabel calls {name}(achieved_goal, desired_goal, info) with an info that has "
                    f"only numbers and small arrays, since replay keeps no more. It failed: "
                    f"{fault_from(error)}"
                ) from error
            apart = together
        self.batched = together is not None and np.allclose(together, apart, atol=1e-5)

    def _together(self, achieved: np.ndarray, desired: np.ndarray, infos: Infos) -> np.ndarray:
        # An array of infos, as Stable-Baselines3 passes.
        values = self.function(achieved, desired, np.array(infos, object))
        return np.broadcast_to(np.asarray(values, np.float32).ravel(), len(achieved))

    def _apart(self, achieved: np.ndarray, desired: np.ndarray, infos: Infos) -> np.ndarray:
        values = [self.function(*step) for step in zip(achieved, desired, infos, strict=True)]
        return np.array(values, np.float32).reshape(len(achieved))

    def __call__(self, achieved: np.ndarray, desired: np.ndarray, infos: Infos | None) -> np.ndarray:
        infos = infos or [{}] * len(achieved)
        call = self._together if self.batched else self._apart
        try:
            return call(achieved.astype(self.dtype), desired.astype(self.dtype), infos).copy()
        except Exception as error:
            raise TrainingError(f"The environment's {self.name} failed: {fault_from(error)}.") from error


def goal_function(env: gym.Env, name: str, desired: Leaf, info: dict[Any, Any]) -> GoalFunction | None:
    """None if the environment lacks the method, or leaves it abstract."""
    if not env.has_wrapper_attr(name):
        return None
    try:
        return GoalFunction(name, env, desired, info)
    except ConfigError as error:
        if isinstance(error.__cause__, NotImplementedError):
            return None
        raise


def needed_info(env: gym.Env, desired: Leaf) -> tuple[InfoLayout | None, dict[Any, Any]]:
    """What to keep of each `info`, if a goal function reads any; and a first step's, as it would be kept."""
    watched = WatchedInfo()
    for name in NAMES:
        with contextlib.suppress(ConfigError):
            goal_function(env, name, desired, watched)
    if not watched.asked:
        return None, {}
    env.action_space.seed(0)
    example = env.step(env.action_space.sample())[-1]
    layout = InfoLayout(example, watched.asked)
    return layout if layout.width else None, layout.unpack(layout.pack(example))
