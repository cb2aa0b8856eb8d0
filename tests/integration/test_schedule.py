"""Parameter schedules, and lifelong streams."""

import json

import gymnasium as gym
import numpy as np
import pytest
import torch

import lightning_rl as rl
from lightning_rl.errors import ConfigError, TrainingError
from lightning_rl.runs.journal import read_curve
from tests.support.envs import Paid
from tests.support.helpers import Watch, command, fit, same_weights, train


def test_the_schedules_end_points():
    schedule = rl.ParameterSchedule({"a": 4, "b": {"c": [0.1, 3]}}, fraction=0.5, end={"d": 0.3})
    assert schedule.factors(0) == {"a": (4, 4), "b.c": (0.1, 3), "d": (1, 1)}
    assert schedule.factors(0.25) == {"a": (2.5, 2.5), "b.c": (pytest.approx(0.55), 2), "d": (0.65, 0.65)}
    assert schedule.factors(0.5) == schedule.factors(1) == {"a": (1, 1), "b.c": (1, 1), "d": (0.3, 0.3)}
    assert rl.ParameterSchedule({"a": 4}, fraction=0).factors(0) == {"a": (1, 1)}
    assert rl.ParameterSchedule({"a": [2, 4]}, fraction=None).factors(1) == {"a": (2, 4)}


def paid_ten():
    env = Paid()
    env.pay = 10
    return env


def scheduled(schedule, **data):
    model, watch = rl.PPO(hidden=[4], epochs=1), Watch()
    callbacks = [rl.Evaluation(every=100, episodes=1), schedule, watch]
    train(model, paid_ten, 400, callbacks, num_envs=1, rollout_steps=100, **data)
    # A round's first episode began before the round did.
    return [
        [episode.total_reward for episode in batch.episodes[1:]] for batch in watch.rounds
    ], model.clock.latest


def test_training_follows_the_schedule_through_its_wrappers_and_evaluation_is_nominal():
    double = lambda env: gym.wrappers.TransformReward(env, lambda reward: 2 * reward)  # noqa: E731
    returns, latest = scheduled(rl.ParameterSchedule({"pay": 3}), wrappers=[double])
    assert list(map(set, returns)) == [{60}, {40}, {20}, {20}] and latest["eval/return"] == 20


def test_each_episode_draws_from_the_range_on_top_of_its_task():
    returns, latest = scheduled(rl.ParameterSchedule({"pay": [2, 4]}, None), tasks=[{"scale": {"pay": 0.1}}])
    drawn = np.concatenate(returns)
    assert len(set(drawn)) == len(drawn) and 2 <= drawn.min() < 2.1 and 3.9 < drawn.max() <= 4
    assert drawn.mean() == pytest.approx(3, abs=0.1) and latest["eval/return"] == 1


class Odometer(gym.Env):
    """Shows how far it has come at its `speed`, which it also pays. It asks to be reset every 5 steps."""

    observation_space, action_space = gym.spaces.Box(-np.inf, np.inf, (1,)), gym.spaces.Box(-1, 1, (1,))
    speed = 1.0

    def reset(self, *, seed=None, options=None):
        self.far = self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.far, self.steps = self.far + self.speed, self.steps + 1
        return np.array([self.far], np.float32), self.speed, False, self.steps % 5 == 0, {}


def test_a_lifelong_stream_is_never_reset_and_drifts_by_windows():
    model, watch = rl.SAC(hidden=[4], batch_size=4), Watch()
    callbacks = [rl.Evaluation(episodes=1), rl.ParameterSchedule(fraction=1, end={"speed": 5}), watch]
    train(model, Odometer, 32, callbacks, lifelong=8, warmup_steps=2)
    whole = watch.rollout
    assert [batch.updates for batch in watch.rounds] == [0, 0] + [1] * 30
    assert not whole.done.any() and whole.first.sum() == 1
    assert torch.equal(
        *(part.flatten() for part in whole.next_obs.values()), whole.reward.cumsum(0).flatten()
    )
    # The change reaches the stream in a window's last step, by when the clock says 7, 15 or 23.
    windows = [(episode.length, episode.total_reward, episode.end_reason) for episode in watch.episodes]
    assert windows == [(8, 8 * (1 + 4 * step / 32), "lifelong_window") for step in (0, 7, 15, 23)]
    assert model.clock.latest["eval/return"] == 5


@pytest.mark.parametrize("options", ["--data.lifelong 7", "--data.time_limit 20"])
def test_resume_is_exact_while_parameters_change(options, monkeypatch, caplog):
    monkeypatch.setattr("lightning_rl.envs.lifelong.STEPS_PER_CHUNK", 16)
    line = "--model PPO --model.hidden [8] --model.epochs 1 --data.env Pendulum-v1 --data.rollout_steps 25"
    line += f" --data.num_envs 1 --eval.every 0 --schedule.start.g [0.5,2] --schedule.fraction null {options}"
    whole = fit(f"{line} --steps 300", "whole")
    for steps in (50, 225, 300):
        parts = fit(f"{line} --steps {steps}", "parts")
    assert same_weights(whole, parts) and "could not be restored" not in caplog.text
    assert read_curve(whole.metrics, "train/return")[-1] == read_curve(parts.metrics, "train/return")[-1]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ("--schedule.start.gravty 2", ConfigError, "Did you mean gravity"),
        ("--schedule.start.gravity [3,1]", ConfigError, r"must be a factor or \[low, high\]"),
        ("--schedule.fraction 0.2", ConfigError, "needs --schedule.start"),
        ("--schedule.fraction null", ConfigError, "needs --schedule.start"),
        ("--data.lifelong 50", TrainingError, "needs an environment that never does"),
        ("--data.lifelong 5 --data.tasks [CartPole-v0]", ConfigError, "can only set and scale"),
        ("--data.lifelong 5 --data.vectorization native", ConfigError, "--data.lifelong needs single"),
        ("--data.tasks '[{scael: {}}]'", ConfigError, "Did you mean scale"),
        ("--data.tasks '[{name: a}, {name: a}]'", ConfigError, "name is its own"),
        ("--data.tasks '[{set: 3}]'", ConfigError, "set must be a mapping"),
        ("--data.tasks '[{set: {__class__.x: 3}}]'", ConfigError, "has no __class__"),
        ("--data.task_id true", ConfigError, "needs --data.tasks"),
    ],
)
def test_bad_options_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        fit(f"--model PPO --data.env CartPole-v1 --eval.every 0 {options}")


def test_each_task_is_evaluated_in_training_and_afterwards(capsys):
    tasks = "[{name: low, env: 'tests.support.envs:Paid', set: {pay: 1}}, {name: high, set: {pay: 5}}]"
    line = f'--data.tasks "{tasks}" --data.task_id true --steps 8 --data.num_envs 1 --data.rollout_steps 8'
    for folder, target, headline in (("all", "", 3), ("one", "--eval.task high", 5)):
        metrics = fit(f"{line} {target}", folder).read_summary()["metrics"]
        found = [metrics[name] for name in ("task/low/eval_return", "task/high/eval_return", "eval/return")]
        assert found == [1, 5, headline]
    with pytest.raises(ConfigError, match=r"name the code yourself with --data.tasks"):
        command("evaluate all --data.env tests.support.envs:Paid")
    capsys.readouterr()
    command("evaluate all --trust_code --json --episodes 3 --mlflow.enabled false")
    result = json.loads(capsys.readouterr().out)
    assert (result["tasks"], result["episodes"], result["mean"]) == ({"low": 1, "high": 5}, 6, 3)
    assert result["interval"] == [3, 3]
    for options, played in (("one", {"high": 5}), ("one --task low", {"low": 1})):
        command(f"evaluate {options} --trust_code --json --episodes 2 --mlflow.enabled false")
        assert json.loads(capsys.readouterr().out)["tasks"] == played
    with pytest.raises(ConfigError, match="must be named low, high, in that order"):
        command("evaluate all --trust_code --data.tasks '[{name: high}, {name: low}]'")


def test_a_run_begun_in_python_cannot_lose_its_schedule_on_the_command_line():
    callbacks = [rl.RunRecord(), rl.ParameterSchedule({"g": 0.1}), rl.Checkpoints()]
    train(rl.RandomAgent(), "Pendulum-v1", 8, callbacks, trainer={"default_root_dir": "run"}, rollout_steps=1)
    with pytest.raises(
        ConfigError, match=r"cannot turn off --schedule\.start .from Python, ParameterSchedule"
    ):
        fit("--steps 16 --schedule.start null")
    assert fit("--steps 16").read_config()["schedule"]["start"] == {"g": 0.1}
