"""Shared by the tests of spaces."""

import numpy as np
from gymnasium import spaces as S
from hypothesis import strategies as st

from lightning_rl import PPO, evaluate_policy
from tests.support.helpers import train

shapes = st.lists(st.integers(1, 3), max_size=3).map(tuple)


starts = st.integers(-50, 50)


BOUNDS = [(-1, 1), (0.1, 0.3), (-7, 1000), (2, 2), (-np.inf, np.inf), (5, np.inf), (-np.inf, -5)]


@st.composite
def boxes(draw):
    shape, dtype = (
        draw(shapes),
        draw(st.sampled_from([np.float16, np.float32, np.float64, np.uint8, np.int32, bool])),
    )
    bounds = BOUNDS if np.dtype(dtype).kind == "f" else [(0, 1)] if dtype is bool else [(0, 255), (3, 9)]
    size = int(np.prod(shape))
    pairs = np.array(draw(st.lists(st.sampled_from(bounds), min_size=size, max_size=size)), dtype)
    return S.Box(pairs[:, 0].reshape(shape), pairs[:, 1].reshape(shape), dtype=np.dtype(dtype).type)


@st.composite
def multi_discretes(draw):
    shape = draw(shapes.filter(len))
    rng = np.random.default_rng(draw(st.integers(0, 9)))
    return S.MultiDiscrete(rng.integers(1, 5, shape), start=rng.integers(-9, 9, shape))


discretes = st.builds(S.Discrete, st.integers(1, 5), start=starts)


integers = discretes | multi_discretes() | shapes.filter(len).map(S.MultiBinary)


keys = st.sampled_from(["next", "done", "a.b", "a_b", "a b", "", "é/∑", "training", "0", 7])


def learned(model, env, steps=384, **data):
    train(model, env, steps, **({"num_envs": 8, "rollout_steps": 8} | data))
    return np.mean([episode.total_reward for episode in evaluate_policy(model.policy, env, 20, seed=1)])


def quick_ppo(**options):
    return PPO(**({"lr": 3e-3, "epochs": 4, "hidden": [32]} | options))


ACTIONS = {
    "discrete": (S.Discrete(3, start=-1), lambda a, cue: a == 2 * cue - 1),
    "multi_discrete": (
        S.MultiDiscrete([2, 3], start=[4, -2]),
        lambda a, cue: np.mean(a == [4 + cue, -2 * cue]),
    ),
    "multi_binary": (S.MultiBinary(2), lambda a, cue: np.mean(a == [cue, 1 - cue])),
    "asymmetric": (S.Box(10, 30, (1,)), lambda a, cue: a[0] > 23 if cue else a[0] < 17),
    "infinite": (S.Box(-np.inf, np.inf, (1,)), lambda a, cue: a[0] > 0.3 if cue else a[0] < -0.3),
    "integer_box": (S.Box(0, 4, (1,), np.int32), lambda a, cue: a[0] > 2 if cue else a[0] < 2),
    "mixed": (
        S.Dict(gear=S.Discrete(2, start=1), pedal=S.Tuple([S.Box(0, 1, ())])),
        lambda a, cue: np.mean([a["gear"] == 1 + cue, (a["pedal"][0] > 0.5) == cue]),
    ),
}
