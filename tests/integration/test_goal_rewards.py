"""Relabelling where a step pays more than its goal's reward, or that reward reads `info`."""

import gymnasium as gym
import pytest
import torch

from lightning_rl import DQN, SAC, Goals
from lightning_rl.errors import ConfigError
from tests.support.goals import Spy
from tests.support.helpers import Watch, fit, same_weights, train
from tests.support.resuming import stop_at
from tests.support.roads import Road, TollRoad


def relabelled(env, n_step=1, **data):
    """The rewards that were learned from, by the place that a step began at. Every goal becomes 4."""
    model = DQN(hidden=[4], batch_size=32, gamma=0.5, n_step=n_step)
    spy = model.extensions["spy"] = Spy()
    # Rounds are whole episodes, and the replay wraps in the middle of one.
    data |= {"num_envs": 3, "rollout_steps": 4, "warmup_steps": 12, "buffer_size": 33}
    train(model, env, 72, [Goals("final", kept=0), watch := Watch()], **data)
    assert not any(episode.logs for episode in watch.episodes)
    places = torch.cat([batch.obs["achieved_goal"][:, 0] for batch, _, _ in spy.seen])
    rewards = torch.cat([batch.reward for batch, _, _ in spy.seen])
    return [reward for place in range(4) for reward in rewards[places == place].unique().tolist()]


@pytest.mark.parametrize(
    ("env", "n_step", "data", "rewards"),
    [
        (Road, 1, {}, [-3, -2 - 5, -1, 0]),
        (Road, 2, {}, [-3 - 7 / 2, -7 - 1 / 2, -1, 0]),
        (Road, 1, {"reward_clip": 20}, [-3, -7, -1, 0]),
        (TollRoad, 1, {}, [-3 * 1, -2 * 2 - 5, -1 * 3 * 2, 0]),
        (TollRoad, 3, {}, [-3 - 9 / 2 - 6 / 4, -9 - 6 / 2, -6, 0]),
        pytest.param(TollRoad, 1, {"vectorization": "subprocess"}, [-3, -9, -6, 0], marks=pytest.mark.heavy),
    ],
)
def test_a_new_goal_keeps_the_penalty_and_gets_the_steps_info(env, n_step, data, rewards, caplog):
    assert relabelled(env, n_step, **data) == rewards
    assert caplog.text.count("A relabelled step keeps the difference") == 1


class Doubled(Road):
    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, 2.0 * (self.at - 10), *rest


@pytest.mark.parametrize(
    ("env", "data", "message"),
    [
        (Doubled, {}, "the difference follows the goal's own reward"),
        (Road, {"reward_clip": 10}, "--data.reward_clip has cut off the difference"),
        (Road, {"wrappers": [gym.wrappers.NormalizeReward]}, "NormalizeReward may change"),
    ],
)
def test_a_difference_that_cannot_be_kept_is_refused(env, data, message):
    with pytest.raises(ConfigError, match=message):
        relabelled(env, **data)


@pytest.mark.parametrize("more", ["", pytest.param("--runners.count 1", marks=pytest.mark.heavy)])
@pytest.mark.usefixtures("quick_workers")
def test_the_kept_infos_are_resumed(more):
    line = (
        f"--model DQN --data.env tests.support.roads:TollRoad --goals.relabel future "
        "--steps 96 --data.warmup_steps 8 "
        f"--data.buffer_size 30 --model.hidden [4] --model.batch_size 8 --eval.episodes 1 {more}"
    )
    stop_at(48, line)
    assert same_weights(fit(line), fit(line, "reference"))


def test_parking_keeps_its_collision_penalty():
    pytest.importorskip("highway_env")
    model = SAC(hidden=[4], batch_size=128)
    spy = model.extensions["spy"] = Spy()
    # Long steps reach a wall soon.
    slow = {"config": {"policy_frequency": 1, "simulation_frequency": 5}}
    data = {"env_kwargs": slow, "warmup_steps": 140}
    train(model, "highway_env:parking-v0", 150, [Goals(), watch := Watch()], **data)
    assert int((watch.rollout.reward < -5).sum()) > 2
    crashes = 0
    for batch, raw, _ in spy.seen:
        gap = (batch.next_obs["achieved_goal"] - batch.next_obs["desired_goal"]).abs()
        crashed = raw.reward < -5
        expected = -(gap @ torch.tensor([1, 0.3, 0, 0, 0.02, 0.02])).sqrt() - 5 * crashed
        torch.testing.assert_close(batch.reward, expected, atol=1e-4, rtol=0)
        crashes += int((crashed & (batch.reward != raw.reward)).sum())
    assert crashes
