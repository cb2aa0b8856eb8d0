"""Logged returns are the task's own where they can be had, and else a notice says that they are not."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import wrappers as W
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from torchrl import envs as T

import lightning_rl as rl
from tests.support.envs import Game, clipped
from tests.support.helpers import Watch, command, fit, train
from tests.support.offline import train_offline

BENEATH, CHANGED = "returns are logged from the environment's own", "logged returns count the changed ones"


class Shaped(gym.Wrapper):
    def step(self, action):
        observation, _, *rest = self.env.step(action)
        return observation, 1.0, *rest


class Logged(gym.Wrapper):
    def step(self, action):
        return self.env.step(action)


def transformed(*transforms, env=None):
    return T.TransformedEnv(env or T.GymWrapper(Game()), T.Compose(*transforms))


def played(env, **data):
    """The returns in training and evaluation, and the largest reward that was learned from."""
    watch, evaluation = Watch(), rl.Evaluation(episodes=2, every=32)
    train(rl.RandomAgent(), env, 32, [watch, evaluation], num_envs=2, rollout_steps=8, **data)
    return {
        evaluation.score,
        *(episode.total_reward for episode in watch.episodes),
    }, watch.rollout.reward.max()


def vector(make, mode=AutoresetMode.NEXT_STEP, kind=SyncVectorEnv):
    return kind([make] * 2, autoreset_mode=mode)


TRUE = {
    "wrapper": clipped,
    "counted outside": lambda: W.RecordEpisodeStatistics(clipped()),
    "counted inside any wrapper": lambda: Shaped(W.RecordEpisodeStatistics(Game())),
    "two wrappers": lambda: W.ClipReward(
        W.TimeAwareObservation(W.TimeLimit(W.NormalizeReward(Game()), 9)), -1, 1
    ),
    "sync": lambda: vector(clipped),
    "async": lambda: vector(clipped, kind=AsyncVectorEnv),
    "wrapped async": lambda: W.vector.NormalizeObservation(vector(clipped, kind=AsyncVectorEnv)),
    "vector wrapper": lambda: W.vector.ClipReward(vector(Game), -1, 1),
    "vector normaliser": lambda: W.vector.ClipReward(W.vector.NormalizeReward(vector(Game)), -1, 1),
    "inside and outside": lambda: W.vector.ClipReward(
        vector(lambda: W.ClipReward(Game(), 0, 9), "SameStep"), -1, 1
    ),
    "transform": lambda: transformed(T.RewardSum(), T.RewardClipping(-1, 1)),
    "after a frame skip": lambda: transformed(T.FrameSkipTransform(2), T.RewardScaling(0, 0.01)),
    "around a batch": lambda: transformed(
        T.SignTransform(["reward"]), env=T.SerialEnv(2, lambda: T.GymWrapper(Game()))
    ),
    "under torchrl": lambda: T.GymWrapper(clipped()),
}


@pytest.mark.parametrize("name", [pytest.param(x, marks=[pytest.mark.heavy] * ("async" in x)) for x in TRUE])
def test_returns_are_the_games_and_the_agent_learns_from_the_changed_rewards(name, caplog):
    assert played(TRUE[name]) == ({200}, 1)
    assert caplog.text.count(BENEATH) == 1 and CHANGED not in caplog.text


@pytest.mark.parametrize(
    "data", [{"action_repeat": 3}, pytest.param({"vectorization": "subprocess"}, marks=pytest.mark.heavy)]
)
def test_the_games_returns_survive_any_way_of_stepping(data):
    assert played(clipped, **data)[0] == {200}


@pytest.mark.parametrize("inner", [W.RecordEpisodeStatistics, W.NormalizeReward])
def test_a_listed_counter_or_normaliser_marks_where_the_score_is(inner):
    assert played(Game, wrappers=[inner, {W.ClipReward: {"max_reward": 1}}]) == ({200}, 1)


@pytest.mark.parametrize(
    ("env", "data"),
    [
        (lambda: Shaped(Game()), {}),
        (lambda: gym.vector.VectorWrapper(vector(lambda: Shaped(Game()))), {}),
        (Game, {"wrappers": [{W.ClipReward: {"max_reward": 1}}]}),
        (Game, {"tasks": [{"wrappers": [{"gymnasium.wrappers.ClipReward": {"max_reward": 1}}]}]}),
        (lambda: T.SerialEnv(2, lambda: transformed(T.RewardClipping(-1, 1))), {}),
        (lambda: transformed(T.RewardClipping(-1, 1), T.FrameSkipTransform(2)), {}),
        (lambda: transformed(T.RewardClipping(-1, 1), T.SelectTransform("observation")), {}),
        (lambda: T.SerialEnv(2, lambda: T.GymWrapper(clipped())), {}),
        (lambda: T.GymWrapper(vector(clipped, AutoresetMode.SAME_STEP)), {}),
    ],
)
def test_where_a_change_may_define_the_task_or_is_out_of_reach_a_notice_says_so(env, data, caplog):
    assert played(env, **data)[0] == {4}
    assert caplog.text.count(CHANGED) == 1
    if "transform" not in caplog.text:
        assert played(env, **data, raw_returns=True)[0] == {200}


@pytest.mark.parametrize(
    "env",
    [
        lambda: Logged(W.RecordEpisodeStatistics(Logged(Game()))),
        lambda: transformed(T.RewardSum(), T.StepCounter()),
        lambda: T.SerialEnv(2, lambda: transformed(T.RewardSum())),
    ],
)
def test_wrappers_that_leave_rewards_alone_get_no_notice(env, caplog):
    assert played(env) == ({200}, 50) and "reward" not in caplog.text


@pytest.mark.parametrize("name", ["wrapper", "vector wrapper", "transform"])
def test_the_changed_returns_can_be_asked_for(name, caplog):
    assert played(TRUE[name], raw_returns=False) == ({4}, 1) and "reward" not in caplog.text


@pytest.mark.parametrize(
    ("env", "name"),
    [
        (lambda: vector(lambda: W.NormalizeObservation(Game())), "NormalizeObservation"),
        (
            lambda: W.vector.ClipReward(vector(lambda: W.NormalizeObservation(Game())), 0, 1),
            "NormalizeObservation",
        ),
        (lambda: transformed(T.VecNormV2(["observation"])), "VecNorm"),
    ],
)
def test_every_run_is_told_of_statistics_that_evaluation_lacks(env, name, caplog):
    played(env), played(env)
    assert caplog.text.count(f"{name} keeps statistics") == 2


@pytest.mark.heavy
def test_native_atari_logs_the_score_and_learns_from_what_it_would_clip(caplog):
    def run(**kwargs):
        train(
            rl.RandomAgent(),
            "ALE/SpaceInvaders-v5",
            800,
            [watch := Watch()],
            vectorization="native",
            num_envs=1,
            rollout_steps=800,
            env_kwargs=kwargs,
        )
        return watch.episodes[0].total_reward, watch.rollout.reward

    (score, learned), (unclipped, rewards) = run(), run(reward_clipping=False)
    assert score == unclipped >= 30 and torch.equal(learned, rewards.clamp(-1, 1))
    train(
        rl.RandomAgent(), lambda: gym.make_vec("ALE/Breakout-v5", 1, episodic_life=True), 1, rollout_steps=1
    )
    assert "Unless it is given reward_clipping=False" in caplog.text and "those of lives" in caplog.text


def test_evaluate_scores_a_run_as_its_training_did(capsys):
    line = "--data.env tests.support.envs:clipped --steps 16 --data.rollout_steps 2 --eval.episodes 1"
    for flag, score in (("true", 200), ("false", 4)):
        assert (
            fit(f"{line} --data.raw_returns {flag}", flag).read_summary()["metrics"]["eval/return"] == score
        )
        command(f"evaluate {flag} --episodes 1 --trust_code --mlflow.enabled false")
        assert f"Mean return {score}.00" in capsys.readouterr().out


@pytest.mark.parametrize("rows_at_once", [1, 2, 3, 100])
def test_a_data_sets_return_counts_every_episodes_last_reward(rows_at_once, monkeypatch):
    monkeypatch.setattr("lightning_rl.data.datasets.d4rl_files.steps_per_chunk", lambda _: rows_at_once)
    # Episodes of 3, 1, 1, 2 and 2 steps. The fourth terminates, and the file ends in the fifth.
    columns = {
        "rewards": 2.0 ** np.arange(9),
        "terminals": np.arange(9) == 6,
        "timeouts": np.isin(np.arange(9), (2, 3, 4)),
    }
    np.savez("steps.npz", observations=np.zeros((9, 1)), actions=np.arange(9) % 2, **columns)
    trainer = train_offline(rl.BC(hidden=[2], batch_size=2), "steps.npz", 1, holdout=0)
    assert trainer.datamodule.table.metrics["dataset/return"] == 511 / 5


class LookAhead(gym.Wrapper):
    def step(self, action):
        copy.copy(self.unwrapped).step(action)
        return self.env.step(action)


class Rally(Game):
    """Steps itself for the opponent's move."""

    def step(self, action, own=True):
        return self.step(action, False) if own else super().step(action)


@pytest.mark.parametrize(
    ("env", "data"),
    [
        (lambda: LookAhead(W.ClipReward(Game(), -1, 1)), {}),
        (lambda: W.ClipReward(Rally(), -1, 1), {}),
        (clipped, {"wrappers": [Logged]}),
    ],
)
def test_listening_for_the_score_changes_nothing_and_counts_each_step_once(env, data):
    assert played(env, **data) == ({200}, 1)


def test_a_recorded_sets_return_is_the_score_and_its_rewards_are_the_wrappers():
    assert rl.record("data", clipped, episodes=2)[0].rewards.sum() == 4
    trainer = train_offline(rl.BC(hidden=[2], batch_size=2), "data", 1, holdout=0)
    assert trainer.datamodule.table.metrics["dataset/return"] == 200


def test_a_recipe_is_cached_apart_for_each_way_of_counting_returns():
    for raw_returns, score in ((None, 200), (False, 4)):
        data = {"env": "tests.support.envs:clipped", "raw_returns": raw_returns}
        trainer = train_offline(rl.BC(hidden=[2], batch_size=2), {"episodes": 2}, 1, **data)
        assert trainer.datamodule.table.metrics["dataset/return"] == score
