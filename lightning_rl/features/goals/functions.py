"""Reading a Gymnasium goal environment."""

import contextlib
import copy
from collections.abc import Callable
from typing import Any, cast

import gymnasium as gym
import numpy as np

from lightning_rl.envs.reading import fault_from
from lightning_rl.errors import ConfigError, TrainingError
from lightning_rl.spaces import Leaf, Spaces
from lightning_rl.spaces.layout import DESIRED

#: Pairs of goals on which a function is tried. Prime, so that it is seldom a side of a goal too.
PROBES = 11


def find_leaf(spaces: Spaces, key: str) -> Leaf | None:
    return next((leaf for leaf in spaces.inputs if leaf.path == (key,)), None)


class GoalFunction:
    """An environment's `compute_…(achieved_goal, desired_goal, info)`, for batches of goals.

    Many take a batch and return one number for all of it. So it is called row by row, unless both ways
    agree on some examples.
    """

    def __init__(self, name: str, function: Callable[..., Any], leaf: Leaf, examples: np.ndarray) -> None:
        self.name, self.function, self.dtype = name, function, leaf.dtype
        # Every other pair is a success.
        desired = examples.copy()
        desired[1::2] = np.roll(examples, 1, 0)[1::2]
        together = None
        with contextlib.suppress(Exception):
            together = self._together(examples, desired)
        try:
            apart = self._apart(examples, desired)
        except Exception as error:
            if together is None:
                raise ConfigError(
                    f"--goals.relabel calls {name}(achieved_goal, desired_goal, info) with an empty info, "
                    f"since replay keeps none. It failed: {fault_from(error)}"
                ) from error
            apart = together
        self.batched = together is not None and np.allclose(together, apart, atol=1e-5)

    def _together(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        # An array of infos, as Stable-Baselines3 passes.
        values = self.function(achieved, desired, np.full(len(achieved), {}))
        return np.broadcast_to(np.asarray(values, np.float32).ravel(), len(achieved))

    def _apart(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        values = [self.function(*pair, {}) for pair in zip(achieved, desired, strict=True)]
        return np.array(values, np.float32).reshape(len(achieved))

    def __call__(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        call = self._together if self.batched else self._apart
        try:
            return call(achieved.astype(self.dtype), desired.astype(self.dtype)).copy()
        except Exception as error:
            raise TrainingError(f"The environment's {self.name} failed: {fault_from(error)}.") from error


def goal_function(env: gym.Env, name: str, desired: Leaf) -> GoalFunction | None:
    """None if the environment lacks the method, or leaves it abstract."""
    if not env.has_wrapper_attr(name):
        return None
    space = copy.deepcopy(cast(gym.spaces.Dict, env.observation_space)[DESIRED])
    space.seed(0)
    examples = np.array([space.sample() for _ in range(PROBES)])
    try:
        return GoalFunction(name, env.get_wrapper_attr(name), desired, examples)
    except ConfigError as error:
        if isinstance(error.__cause__, NotImplementedError):
            return None
        raise
