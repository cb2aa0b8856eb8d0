"""Sequence replay, on streams in which every step says where it came from."""

import io

import gymnasium as gym
import numpy as np
import pytest
import torch

from lightning_rl.core.batches import ReplayNeeds, Rollout
from lightning_rl.data.replay.sequences import SequenceReplay
from lightning_rl.errors import ConfigError
from lightning_rl.spaces import Layout, Spaces
from tests.support.helpers import batches

SPACES = Spaces(Layout(gym.spaces.Box(0, np.inf, (2,))), Layout(gym.spaces.Box(-1, 1, (1,))))
LENGTH, ENVS = 4, 3


class Streams:
    """Environments that show (their index, how many observations they have shown before).

    The action, the reward and the recorded latent are that count too, where the step began.
    """

    def __init__(self, end_chance=0.25, resets_take_a_step=False):
        self.rng, self.end_chance, self.lazy = np.random.default_rng(0), end_chance, resets_take_a_step
        self.count, self.first, self.resetting = np.zeros(ENVS), np.ones(ENVS, bool), np.zeros(ENVS, bool)
        self.firsts, self.terminals = {(env, 0) for env in range(ENVS)}, set()

    def step(self):
        valid = ~self.resetting
        # Unequal chances, so that the streams drift apart.
        ended = valid & (self.rng.random(ENVS) < self.end_chance * np.arange(1, ENVS + 1) / 2)
        terminated = ended & (self.rng.random(ENVS) < 0.5)
        count = np.where(valid, self.count, -9)
        obs, next_obs = (np.stack([np.arange(ENVS), count + ahead], 1) for ahead in (0, 1))
        row = obs, count[:, None], count, next_obs, terminated, (ended & ~terminated) | ~valid
        row += (self.first & valid, valid)
        self.terminals |= {(env, count[env] + 1) for env in np.flatnonzero(terminated)}
        self.firsts |= {(env, count[env] + 2) for env in np.flatnonzero(ended)}
        self.count = self.count + valid + ended
        self.first, self.resetting = ended | ~valid, ended & self.lazy
        return row

    def rollout(self, steps):
        columns = [torch.tensor(np.array(c)) for c in zip(*(self.step() for _ in range(steps)), strict=True)]
        obs, action, reward, next_obs = (column.float() for column in columns[:4])
        obs, next_obs = {"observation": obs}, {"observation": next_obs}
        return Rollout(obs, action, reward, next_obs, *columns[4:], {}, recorded={"latent": action.clone()})


def make(capacity=30, batch_size=8, seed=0):
    return SequenceReplay(
        SPACES, ReplayNeeds(batch_size, 1, length=LENGTH, latent_size=1), capacity, ENVS, 1, seed
    )


def places(batch):
    """Each step's environment and count, as [time, batch]."""
    return batch.obs["observation"].long().unbind(-1)


def starts(batch):
    env, count = places(batch)
    return list(zip(env[0].tolist(), count[0].tolist(), strict=True))


def among(known, env, count):
    pairs = zip(env.flatten().tolist(), count.flatten().tolist(), strict=True)
    return torch.tensor([pair in known for pair in pairs]).view_as(env)


@pytest.mark.parametrize("lazy", [False, True], ids=["same-step resets", "next-step resets"])
@pytest.mark.parametrize("round_steps", [1, 7, 25])
def test_sequences_are_one_environments_consecutive_steps_with_final_observations(lazy, round_steps):
    streams, replay = Streams(resets_take_a_step=lazy), make()
    replay.extend(streams.rollout(LENGTH))
    for _ in range(60 // round_steps + 1):
        replay.extend(streams.rollout(round_steps))
        for batch in batches(replay, 2, 0):
            env, count = places(batch)
            assert (env == env[0]).all() and (count.diff(dim=0) == 1).all()
            assert (count[0] > torch.tensor(replay.oldest)[env[0]]).all()
            assert torch.equal(batch.first, among(streams.firsts, env, count))
            assert torch.equal(batch.terminal, among(streams.terminals, env, count))
            before = torch.where(batch.first, 0, count - 1).float()
            assert torch.equal(batch.reward, before) and torch.equal(batch.action[..., 0], before)
            goes_on = ~batch.first[0]
            assert torch.equal(batch.latent[goes_on, 0], before[0, goes_on])
    assert len(replay) == replay.capacity == 30 and (lazy or len(set(replay.time)) > 1)


def test_fresh_steps_come_first_and_once_then_draws_are_uniform():
    streams, replay = Streams(end_chance=0), make(capacity=300, batch_size=2)
    replay.extend(streams.rollout(9))
    fresh = [start for batch in batches(replay, 3, 0) for start in starts(batch)]
    assert fresh == [(env, count) for count in (1, 5) for env in range(ENVS)]
    drawn = [start for batch in batches(replay, 450, 0) for start in starts(batch)]
    shares = [drawn.count((env, count)) for env in range(ENVS) for count in range(1, 7)]
    assert sum(shares) == 900 and min(shares) > 30 and max(shares) < 70
    replay.extend(streams.rollout(3))
    assert [start for batch in batches(replay, 2, 0) for start in starts(batch)][:3] == [
        (0, 9),
        (1, 9),
        (2, 9),
    ]


def test_latents_are_written_back_to_their_own_steps_after_the_buffer_wraps():
    streams, replay, written, checked = Streams(), make(batch_size=3), set(), 0
    replay.extend(streams.rollout(LENGTH))
    for _ in range(30):
        replay.extend(streams.rollout(2))
        for batch, _, rows in replay.draw(2, 0):
            env, count = places(batch)
            rewritten = among(written, env[0], count[0] - 1)
            expected = torch.where(rewritten, -(count[0] - 1) - 500 * env[0], count[0] - 1).float()
            goes_on = ~batch.first[0]
            assert torch.equal(batch.latent[goes_on, 0], expected[goes_on])
            checked += int((rewritten & goes_on & (count[0] > replay.rows)).sum())
            replay.write_back(rows, (-count - 500 * env).float().unsqueeze(-1))
            # The newest step has yet to be acted on, and then takes the policy's own latent.
            pairs = zip(env.flatten().tolist(), count.flatten().tolist(), strict=True)
            written |= {(e, c) for e, c in pairs if c < replay.time[e] - 1}
    assert checked > 50


def test_a_late_write_back_spares_the_steps_that_took_its_cells():
    streams, replay = Streams(end_chance=0), make(batch_size=3)
    replay.extend(streams.rollout(LENGTH))
    rows = next(replay.draw(1, 0)).rows
    replay.extend(streams.rollout(8))
    replay.write_back(rows, torch.full((LENGTH, 3, 1), -1.0))
    assert replay.steps.first_rows(5)["latent"][:, 0, 0].tolist() == [10, 11, 2, -1, -1]


def test_a_cut_episode_does_not_run_into_the_next():
    streams, replay = Streams(end_chance=0), make(batch_size=3)
    replay.extend(streams.rollout(2))
    replay.cut(np.array([1]))
    replay.extend(streams.rollout(2))
    batch = replay.gather(np.zeros(ENVS, int), np.arange(ENVS))
    assert batch.first.nonzero().tolist() == [[2, 1]] and not batch.terminal.any()


@pytest.mark.parametrize("steps", [0, 5, 23])
def test_a_saved_replay_goes_on_as_the_original_and_peeking_changes_nothing(steps):
    streams, original, restored, file = Streams(), make(), make(seed=1), io.BytesIO()
    if steps:
        original.extend(streams.rollout(steps))
        next(batches(original, 1, 0))
    torch.save(original.state_dict(), file)
    restored.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    rollout = streams.rollout(5)
    for replay in (original, restored):
        replay.extend(rollout)
    restored.peek(torch.Generator())
    torch.testing.assert_close(list(batches(original, 3, 0)), list(batches(restored, 3, 0)), rtol=0, atol=0)


def test_a_buffer_too_small_or_too_large_is_refused():
    with pytest.raises(ConfigError, match="buffer_size must be at least 15"):
        make(capacity=14)
    with pytest.raises(ConfigError, match="GiB is free"):
        make(capacity=10**13)
