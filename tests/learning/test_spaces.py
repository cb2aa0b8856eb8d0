import numpy as np
import pytest
from gymnasium import spaces as S

from lightning_rl import DQN, PPO, SAC, TD3, PolicyGradient
from tests.support.envs import Cue, Recall
from tests.support.spaces import (
    ACTIONS,
    learned,
    quick_ppo,
)


def spot(shape, axis, dtype=np.uint8, high=255):
    """Two images that differ only in which half of one axis is lit."""
    lit = np.zeros(shape, dtype)
    np.moveaxis(lit, axis, 0)[: shape[axis] // 2] = high
    return S.Box(0, high, shape, dtype), [lit, np.flip(lit, axis)]


def goal(value):
    return {"observation": np.zeros(2), "achieved_goal": np.zeros(1), "desired_goal": np.array([value])}


UNIT = S.Box(-1, 1, (1,), np.float64)


OBSERVATIONS = {
    "matrix": (S.Box(-9, 9, (2, 3), np.int16), [np.eye(2, 3, dtype=np.int16), np.eye(2, 3, 1, np.int16)]),
    "scalar": (S.Box(-1, 1, ()), [-0.5, 0.5]),
    "offset": (S.Box(0, 2000, (1,)), [np.float32([1000]), np.float32([1001])]),
    "channels_last": spot((12, 9, 3), 1),
    "channels_first": spot((3, 20, 17), 0),
    "grey": spot((8, 8), 0),
    "float_image": spot((6, 6, 1), 0, np.float32, 1),
    "discrete": (S.Discrete(3, start=-7), [-7, -5]),
    "multi_discrete": (S.MultiDiscrete([2, 3], start=[5, -1]), [np.array([5, -1]), np.array([5, 1])]),
    "multi_binary": (S.MultiBinary([2, 2]), [np.eye(2, dtype=np.int8), np.ones((2, 2), np.int8)]),
    "nested": (
        S.Dict(
            {"next": S.Tuple([S.Discrete(2), S.Dict({"a.b": S.Discrete(2, start=3)})]), "note": S.Text(5)}
        ),
        [{"next": (0, {"a.b": value}), "note": "hello"} for value in (3, 4)],
    ),
    "goal": (
        S.Dict(observation=S.Box(-1, 1, (2,)), achieved_goal=UNIT, desired_goal=UNIT),
        [goal(-1.0), goal(1.0)],
    ),
}


@pytest.mark.parametrize("kind", OBSERVATIONS)
def test_a_cue_is_learned_through_each_kind_of_observation(kind):
    assert learned(quick_ppo(), lambda: Cue(*OBSERVATIONS[kind])) == 1


def test_replay_algorithms_learn_from_images():
    data = {"warmup_steps": 64, "buffer_size": 500}
    assert learned(DQN(batch_size=16, hidden=[32]), lambda: Cue(*spot((8, 8), 0)), **data) == 1
    for kind, options in ((SAC, {"temperature": 0.05}), (TD3, {"exploration_noise": 0.5})):
        env = lambda: Cue(*spot((8, 8), 0), UNIT, lambda action, cue: (action[0] > 0) == cue)  # noqa: E731
        assert learned(kind(lr=1e-3, batch_size=16, hidden=[32], **options), env, 320, **data) == 1


@pytest.mark.parametrize("kind", ACTIONS)
def test_a_cue_is_learned_through_each_kind_of_action(kind):
    space, score = ACTIONS[kind]
    env = lambda: Cue(action_space=space, score=score)  # noqa: E731
    assert learned(quick_ppo(), env, 640) == 1
    if kind.startswith(("discrete", "multi")):
        assert learned(DQN(lr=3e-3, hidden=[32]), env, warmup_steps=128, buffer_size=500) == 1


@pytest.mark.parametrize("kind", [kind for kind in ACTIONS if kind.startswith(("multi", "mixed"))])
def test_sac_learns_a_cue_through_several_choices_and_through_mixed_actions(kind):
    space, score = ACTIONS[kind]
    model = SAC(lr=5e-3, hidden=[32], batch_size=64, temperature=0.05)
    env = lambda: Cue(action_space=space, score=score)  # noqa: E731
    assert learned(model, env, 500, warmup_steps=200, buffer_size=500) == 1


def test_memory_solves_a_task_that_plain_ppo_cannot():
    options = {"steps": 6000, "rollout_steps": 22}  # Episodes straddle rounds and sequences.
    assert learned(quick_ppo(), Recall, **options) < 0.8
    model = quick_ppo(recurrent=True, memory_size=16, sequence_length=8, batch_size=192, lr=0.01)
    assert learned(model, Recall, **options) == 1
    for cue in (0, 1):
        state = None
        for observation in [[1 - 2 * cue, 0], [2 * cue - 1, 0], [0, 0], [0, 0], [0, 0], [0, 1]]:
            start = np.array([observation[0] != 0])
            action, state = model.policy.predict(np.float32(observation), state, start)
        assert action == cue


@pytest.mark.parametrize("kind", [PPO, PolicyGradient, DQN])
def test_stacked_frames_solve_a_task_that_one_frame_cannot(kind):
    data = {"warmup_steps": 128, "buffer_size": 500} if kind is DQN else {}
    scores = [
        learned(kind(lr=5e-3, frame_stack=n, hidden=[32]), lambda: Recall(2), 1024, **data) for n in (2, 3)
    ]
    assert scores[0] < 0.8 and scores[1] == 1
