"""Goal relabelling, against episodes whose every step says where it is."""

import itertools

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3.common.envs import BitFlippingEnv

from lightning_rl import DQN, PPO, SAC, DreamerV3, Goals
from lightning_rl.envs.builtin.bit_flip import BitFlip
from lightning_rl.envs.builtin.reach import Reach
from lightning_rl.errors import ConfigError
from lightning_rl.features.goals.episode_ends import EpisodeEnds
from tests.support.goals import Spy
from tests.support.helpers import Watch, fit, same_weights, train
from tests.support.resuming import stop_at
from tests.support.user_code import points

GAMMA, FALL = 0.5, 5
SMALL = {"hidden": [4], "batch_size": 32, "gamma": GAMMA}


class Trail(gym.Env):
    """Is at (the episode's length and a random tag, time), and is asked for (0, 0), which never comes.

    An episode of length `FALL` terminates, whatever its goal. The others are truncated.
    """

    place = gym.spaces.Box(0, 100, (2,))
    observation_space = gym.spaces.Dict(achieved_goal=place, desired_goal=place)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.at = np.float32([self.np_random.uniform(1, 7.99), 0])
        return self._observe(), {}

    def _observe(self):
        return {"achieved_goal": self.at, "desired_goal": np.zeros(2, np.float32)}

    def step(self, action):
        self.at = self.at + np.float32([0, 1])
        over, reward = self.at[1] == int(self.at[0]), self.compute_reward(self.at, np.zeros(2), {})
        return self._observe(), float(reward), over and self.at[1] == FALL, over and self.at[1] != FALL, {}

    def compute_reward(self, achieved, desired, info):
        return 10 - abs(achieved[..., 1] - desired[..., 1])


class EndingTrail(Trail):
    def compute_terminated(self, achieved, desired, info):
        return np.array_equal(achieved, desired)  # One answer for a whole batch.


def spied(env, goals, steps=120, data=None, **options):
    model = DQN(**SMALL | {"n_step": 1} | options)
    spy = model.extensions["spy"] = Spy()  # Added first, and must still run after the relabelling.
    data = {"num_envs": 3, "rollout_steps": 2, "warmup_steps": 12, "buffer_size": 45} | (data or {})
    train(model, env, steps, [goals], **data)
    return spy.seen


def newest(part, stack):
    return (part[:, -1] if stack > 1 else part).tolist()


@pytest.mark.parametrize(
    ("env", "n_step", "stack", "prioritized"),
    [(Trail, 1, 1, False), (EndingTrail, 1, 3, True), (Trail, 3, 2, False), (EndingTrail, 4, 1, False)],
)
def test_goals_come_from_the_episodes_future_and_targets_follow(env, n_step, stack, prioritized):
    kept, offsets = [], set()
    for batch, raw, stored in spied(env, Goals(), n_step=n_step, frame_stack=stack, prioritized=prioritized):
        assert not raw.obs["desired_goal"].any() and not raw.next_obs["desired_goal"].any()
        for name in ("obs", "next_obs"):
            mine, theirs = getattr(batch, name), getattr(raw, name)
            assert torch.equal(mine["achieved_goal"], theirs["achieved_goal"])
            frames = mine["desired_goal"].reshape(32, stack, 2)
            assert (frames == batch.obs["desired_goal"].reshape(32, stack, 2)[:, :1]).all()
        places, goals = (newest(batch.obs[name], stack) for name in ("achieved_goal", "desired_goal"))
        for row, ((episode, time), goal) in enumerate(zip(places, goals, strict=True)):
            last = min(int(episode), time + stored[row])
            kept.append(goal == [0, 0])
            if not kept[-1]:
                assert goal[0] == episode and time < goal[1] <= last
                offsets.add(goal[1] - time)
            reward, discount = 0.0, 1.0
            for now in range(int(time) + 1, int(min(time + n_step, last)) + 1):
                reward += discount * (10 - abs(now - goal[1]))
                ends = now == int(episode) == FALL or (env is EndingTrail and [episode, now] == goal)
                discount *= 0 if ends else GAMMA
            assert (batch.reward[row], batch.discount[row]) == (reward, discount)
    assert np.mean(kept) == pytest.approx(0.2, abs=0.05) and offsets >= {1, 2, 3, 4, 5}


def test_future_goals_are_drawn_evenly_up_to_the_last_stored_step():
    drawn = []
    for batch, _, stored in spied(Trail, Goals(kept=0), batch_size=256):
        episode, time = batch.obs["achieved_goal"].T
        left = torch.minimum(episode.floor() - time, torch.from_numpy(stored))
        drawn.append((batch.obs["desired_goal"][:, 1] - time)[left == 3])
    shares = torch.cat(drawn).long().bincount(minlength=4) / sum(map(len, drawn))
    assert shares.tolist() == pytest.approx([0, 1 / 3, 1 / 3, 1 / 3], abs=0.05)


def test_final_goals_are_the_last_stored_step():
    for batch, _, stored in spied(Trail, Goals("final", kept=0)):
        episode, time = batch.obs["achieved_goal"].T
        last = torch.minimum(episode.floor(), time + torch.from_numpy(stored))
        assert torch.equal(batch.obs["desired_goal"], torch.stack([episode, last], 1).float())


def test_kept_goals_leave_a_batch_as_it_was_with_clipped_rewards_and_ends_on_success():
    ends = 0
    for batch, raw, _ in spied(lambda: BitFlip(3), Goals(kept=1), n_step=2, data={"reward_clip": 0.5}):
        assert torch.equal(batch.reward, raw.reward) and torch.equal(batch.discount, raw.discount)
        ends += int((raw.discount == 0).sum())
    assert ends > 0


def test_the_index_of_ends_follows_a_ring_that_wraps_and_is_cut():
    def check(trainer):
        replay = trainer.datamodule.replay
        index.append(index[-1] if index else EpisodeEnds(replay.frames))
        time, env = replay.locate(np.arange(len(replay)))
        ended = replay.frames.ended(time, env)
        stops = set(zip(time[ended], env[ended], strict=True))
        wanted = [
            next(t for t in itertools.count(start) if (t, e) in stops or t == replay.frames.time - 1)
            for start, e in zip(time, env, strict=True)
        ]
        assert index[-1].last(time, env).tolist() == wanted
        replay.cut(np.array([1]))

    index = []
    watch = Watch(dict.fromkeys([*range(1, 12), 25, 26], check))
    data = {"num_envs": 3, "rollout_steps": 2, "warmup_steps": 159, "buffer_size": 30}
    train(DQN(**SMALL), Trail, 160, [watch], **data)
    assert len(index) == 13


def test_statistics_of_the_desired_goal_cover_the_relabelled_ones():
    model = DQN(**SMALL, normalize_observations=True)
    train(model, Trail, 64, [Goals()], warmup_steps=60)
    assert (model.policy.preprocess.inputs[1].normalizer.variance > 1).all()


@pytest.mark.parametrize("form", [{}, {"discrete_obs_space": True}, {"image_obs_space": True}])
def test_another_librarys_goal_environment(form, caplog):
    seen = spied(lambda: BitFlippingEnv(2, max_steps=4, **form), Goals(), steps=40)
    for batch, _, _ in seen:
        same = batch.next_obs["achieved_goal"] == batch.obs["desired_goal"]
        assert torch.equal(batch.reward, same.reshape(32, -1).all(1).float() - 1)
    assert seen and caplog.text.count("no compute_terminated") == 1


class NeedsInfo(Trail):
    def step(self, action):
        return self._observe(), 0.0, False, False, {"effort": "high"}

    def compute_reward(self, achieved, desired, info):
        return len(info["effort"])


def doubled():
    return gym.wrappers.TransformReward(Trail(), lambda reward: 2 * reward)


@pytest.mark.parametrize(
    ("model", "env", "goals", "data", "message"),
    [
        (PPO, Reach, {}, {}, "cannot extend PPO: it needs a replay of transitions"),
        (DreamerV3, Reach, {}, {}, "cannot extend DreamerV3: it needs a replay of transitions"),
        (SAC, "Pendulum-v1", {}, {}, "achieved_goal and desired_goal.*Pendulum-v1 has Box"),
        (SAC, "LightningRL/ReachPictures-v0", {}, {}, "with --vae.latents, the images"),
        (SAC, Reach, {"prior": 0.5}, {}, "--goals.prior needs latent goals"),
        (SAC, Reach, {"prior": 0.5, "kept": 0.6}, {}, "add up to 1.1"),
        (SAC, Reach, {}, {"action_repeat": 2}, "--data.action_repeat"),
        (DQN, NeedsInfo, {}, {}, "compute_reward.* only numbers and small arrays.*effort"),
        (DQN, doubled, {}, {}, "it gave 9 for a step that paid 18, and TransformReward may"),
    ],
)
def test_what_cannot_be_relabelled_is_refused(model, env, goals, data, message):
    with pytest.raises(ConfigError, match=message):
        train(model(), env, 32, [Goals(**goals)], **data)


def test_a_resumed_run_equals_an_uninterrupted_one():
    line = (
        "--config goals/bits --steps 320 --data.warmup_steps 32 --data.buffer_size 120 --model.hidden [8] "
        "--model.n_step 2 --model.batch_size 8 --data.env_kwargs.bits 4 --eval.episodes 2 --eval.every 160"
    )
    stop_at(192, line)
    resumed, reference = fit(line), fit(line, "reference")
    assert same_weights(resumed, reference) and points(resumed) == points(reference)
