"""The distance and locomotion networks, and walking to goals with them."""

import numpy as np
import pytest
import torch

import lightning_rl as rl
from lightning_rl.errors import CheckpointError, ConfigError
from lightning_rl.features.navigation.learners import DistanceLearner, LocomotionLearner
from lightning_rl.features.navigation.trajectories import TrajectoryBuffer
from tests.support.envs import Counter
from tests.support.helpers import Watch, fit, train, weights
from tests.support.user_code import CARTPOLE


@pytest.fixture
def trails():
    """A ring that has wrapped, of episodes that show their own number and each step's."""
    watch, model = Watch(), rl.RandomAgent()
    train(model, lambda: Counter(longest=45), 1200, [watch], num_envs=3, rollout_steps=50)
    trails = TrajectoryBuffer(model.policy.spaces, 1000, 3)
    for batch in watch.rounds:
        trails.extend(batch.rollout)
    return trails


def examples(learner, trails, held_out=False):
    learner.buffer, rng = trails, np.random.default_rng(0)
    parts = learner.examples(learner.usable(trails.spans(held_out)).draw(4000, rng), rng)
    return [next(iter(part.values())) for part in parts[:-1]], parts[-1]


def test_pairs_come_from_one_episode_in_either_order_and_are_labelled_by_their_gap(trails):
    (a, b), is_far = examples(DistanceLearner(), trails)
    episode, gap = (b - a).T
    assert not episode.any() and is_far.mean() == 0.5
    assert set(gap[is_far == 0].tolist()) == {-4, -3, -2, -1, 1, 2, 3, 4}
    assert gap[is_far == 1].abs().min() == 25 and (gap[is_far == 1] > 0).float().mean() == pytest.approx(
        0.5, 0.1
    )


def test_locomotion_sees_the_step_before_and_a_goal_up_to_five_ahead(trails):
    (previous, current, goal), _ = examples(LocomotionLearner(), trails)
    assert torch.equal(previous[:, 0], goal[:, 0]) and set((goal - current)[:, 1].tolist()) == {1, 2, 3, 4, 5}
    back = (current - previous)[:, 1]
    assert not back[current[:, 1] == 0].any() and (back[current[:, 1] > 0] == 1).float().mean() > 0.98


def test_whole_episodes_are_held_out(trails):
    learned, tested = (
        set(examples(LocomotionLearner(), trails, kept)[0][0][:, 0].tolist()) for kept in (False, True)
    )
    assert learned.isdisjoint(tested) and 0.03 < len(tested) / len(learned) < 0.2


def test_a_lifelong_run_holds_out_windows():
    model = rl.Locomotion()
    train(model, "Pendulum-v1", 1024, lifelong=50, rollout_steps=64)
    assert len(model.extensions["locomotion"].buffer.spans(held_out=True).time) == 100
    assert "explore/locomotion_test_error" in model.clock.latest


def test_a_trained_distance_network_serves_a_later_run():
    source = fit(
        "--model Distance --model.far 8 --data.env CartPole-v1 --steps 1024 --eval.every 0", "source"
    )
    line = f"{CARTPOLE} --steps 600 --explore.bonus episodic --distance.init_from source"
    mine, theirs = weights(fit(f"{line} --distance.updates_per_step 0")), weights(source)
    names = [name for name in theirs if name.startswith("extensions.distance.")]
    assert len(names) > 5 and all(torch.equal(mine[name], theirs[name]) for name in names)
    for flags, message in {
        "--distance.features 3": "has other sizes",
        "--data.env Acrobot-v1": "was trained on",
        "--locomotion.init_from source": "has no locomotion network",
    }.items():
        with pytest.raises(ConfigError, match=message):
            fit(f"{line} {flags}", "refused")
    with pytest.raises(CheckpointError, match="no locomotion network"):
        rl.load_navigator("source")
    with pytest.raises(CheckpointError, match="only weights"):
        rl.load_navigator(source.policy)


def test_episodes_too_short_for_far_pairs_are_reported(caplog, monkeypatch):
    monkeypatch.setattr("lightning_rl.features.navigation.learners.PATIENCE", 1000)
    train(rl.Distance(), Counter, 2048)
    assert caplog.text.count("no stored episode lasts over 25 steps") == 1
