import json
import shlex
import time
import weakref
from typing import ClassVar

import gymnasium as gym
import numpy as np
import pytest

from lightning_rl import cli
from lightning_rl.config.layers import read_request
from lightning_rl.envs.check.speed import Timing, recommend
from lightning_rl.errors import ConfigError
from lightning_rl.runs import store

QUICK = "--seconds 0.02 --max_envs 1 --episodes 3"


def command(line):
    """Not the shared helper: worker processes import this module, and that one imports torch."""
    cli.run(shlex.split(line))


class Corridor(gym.Env):
    """Ten steps that pay 1 each, with one `fault`."""

    observation_space, action_space = gym.spaces.Box(0, 10, (2,)), gym.spaces.Discrete(3, start=1)
    open_copies: ClassVar = weakref.WeakSet()

    def __init__(self, fault=None):
        if fault == "exclusive" and Corridor.open_copies:
            raise OSError("the port is taken")
        Corridor.open_copies.add(self)
        self.fault, self.lifetime, self.buffer = fault, 0, np.zeros(2, np.float32)

    def close(self):
        Corridor.open_copies.discard(self)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        self.noise = np.random.default_rng().random() if self.fault == "unseeded" else self.np_random.random()
        return self.observe() if self.fault == "old_reset" else (self.observe(), self.info())

    def observe(self):
        self.buffer[:] = self.steps % 11 * (2 if self.fault == "bounds" else 1), self.noise
        if self.fault == "shape":
            return np.zeros(3, np.float32)
        return self.buffer if self.fault == "reuse" else self.buffer.copy()

    def info(self):
        return {"action_mask": np.arange(3) == self.steps % 3} if self.fault == "masked" else {}

    def step(self, action):
        assert self.fault != "masked" or action == 1 + self.steps % 3, "an invalid action"
        self.steps, self.lifetime = self.steps + 1, self.lifetime + 1
        if self.fault == "slow":
            time.sleep(0.005)
        if self.fault == "raises" and self.steps == 7:
            raise KeyError("wall")
        reward = np.nan if self.fault == "nan" and self.steps == 5 else 1.0
        if self.fault == "hidden" and self.steps == 10:
            reward = float(self.lifetime)
        if self.fault == "old_step":
            return self.observe(), reward, False, {}
        return self.observe(), reward, self.steps == 10 and self.fault != "endless", False, self.info()


def batch_of_three():
    return gym.make_vec("CartPole-v1", 3, "vector_entry_point")


def torchrl_pendulum():
    from torchrl.envs import PendulumEnv, StepCounter, TransformedEnv

    return TransformedEnv(PendulumEnv(), StepCounter(5))


@pytest.fixture
def check(capfd):
    def as_json(fault=None, env=f"{__name__}:Corridor", options=""):
        Corridor.open_copies.clear()
        code = 0
        options += f" --data.env_kwargs.fault {fault}" * bool(fault)
        try:
            command(f"check-env {env} {QUICK} --json --mlflow.enabled false {options}")
        except SystemExit as stop:
            code = stop.code
        report = json.loads(capfd.readouterr().out)
        assert code == (not report["ok"])
        return report

    return as_json


@pytest.mark.parametrize("fault", [None, "masked"])
def test_a_sound_environment_passes(check, fault):
    report = check(fault)
    assert report["findings"] == [] and report["resume"]["exact"]
    assert [name for name, why in report["algorithms"].items() if not why] == [
        "PPO",
        "PolicyGradient",
        "DQN",
        "PQN",
        "SAC",
        "DreamerV3",
    ]
    assert report["spaces"]["masked"] == bool(fault)
    assert (report["random"]["mean"], report["random"]["length"]) == (10, 10)
    assert report["video"] == {"works": False, "reason": "its constructor takes no render_mode"}
    assert not Corridor.open_copies


@pytest.mark.parametrize(
    ("fault", "level", "message"),
    [
        ("old_reset", "error", "reset() must return (observation, info)"),
        ("old_step", "error", "step() must return (observation, reward, terminated, truncated, info)"),
        ("shape", "error", "has shape (3,), but its space says (2,)"),
        ("bounds", "error", "At step 6, observation holds 12, outside its space's 0 to 10"),
        ("nan", "error", "At step 5, the reward is nan"),
        ("raises", "error", "KeyError: 'wall' (test_check_env.py, line"),
        ("unseeded", "warning", "The same seed and actions gave another episode"),
        ("reuse", "warning", "share an object"),
        ("endless", "warning", "set --data.time_limit"),
    ],
)
def test_each_fault_is_named_once(check, fault, level, message, monkeypatch):
    monkeypatch.setattr("lightning_rl.evaluation.environment.MAX_EPISODE_STEPS", 100)
    report = check(fault)
    (found,) = report["findings"]
    assert found["level"] == level and message in found["message"]
    assert report["ok"] == (level == "warning")


@pytest.mark.parametrize("fault", ["unseeded", "hidden"])
def test_an_inexact_resume_is_foreseen(check, fault):
    assert not check(fault)["resume"]["exact"]


@pytest.mark.heavy
def test_speed_is_measured_in_each_layout(check):
    report = check("slow", options="--max_envs 2 --seconds 0.2 --episodes 1")
    rates = {(x["vectorization"], x["num_envs"]): x["steps_per_second"] for x in report["speed"]}
    assert list(rates) == [("in_process", 1), ("in_process", 2), ("subprocess", 2)]
    assert 20 < rates["in_process", 1] < 200 and 20 < rates["in_process", 2] < 200
    assert 20 < rates["subprocess", 2] < 400


@pytest.mark.parametrize(
    ("rates", "wanted"),
    [((40_000, 60_000, 9_000), 1), ((100, 101, 110), 0), ((100, 101, 350), 2)],
    ids=["fast: share the policy's call", "slow and serial", "slow and parallel"],
)
def test_the_recommendation(rates, wanted):
    layouts = [("in_process", 1), ("in_process", 8), ("subprocess", 4)]
    timings = [Timing(*layout, 0, 0, rate) for layout, rate in zip(layouts, rates, strict=True)]
    assert recommend(timings) is timings[wanted]


def test_an_environment_that_cannot_share_a_process(check):
    report = check("exclusive", options="--max_envs 2")
    assert report["ok"] and report["resume"]["exact"]
    assert "2 copies do not run in_process" in report["findings"][0]["message"]


@pytest.mark.parametrize(("factory", "copies"), [("batch_of_three", 3), ("torchrl_pendulum", 1)])
def test_vector_and_torchrl_environments(check, factory, copies):
    report = check(env=f"{__name__}:{factory}")
    assert report["ok"], report["findings"]
    assert report["recommended"]["num_envs"] == copies and not report["resume"]["exact"]


def test_the_report_suggests_a_command_and_reaches_mlflow(tracking_uri, capfd):
    wrappers = "[{gymnasium.wrappers.ClipReward: {min_reward: -1}}]"
    command(f"check-env Pendulum-v1 {QUICK} --data.env_kwargs.g 9 --data.wrappers '{wrappers}'")
    text = capfd.readouterr().out
    assert "PPO, PolicyGradient, SAC, TQC, CrossQ, FlashSAC, TD3" in text
    assert "not DQN: it needs discrete actions" in text
    assert "Video:        works" in text
    suggested = read_request(shlex.split(text.partition(" fit ")[2])).config["data"]
    assert suggested == {
        "env": "Pendulum-v1",
        "env_kwargs": {"g": 9},
        "wrappers": [{"gymnasium.wrappers.ClipReward": {"min_reward": -1}}],
        "num_envs": 1,
    }
    client = store.open_client(tracking_uri)
    (run,) = client.search_runs([store.experiment_id(client, store.DEFAULT_EXPERIMENT)])
    assert (run.info.run_name, run.info.status) == ("check-env Pendulum-v1", "FINISHED")
    assert run.data.params["data.env_kwargs.g"] == "9"
    assert -200 <= run.data.metrics["check/random_return"] < 0
    assert {file.path for file in client.list_artifacts(run.info.run_id)} == {
        "check_env.json",
        "check_env.txt",
    }


@pytest.mark.parametrize(
    ("line", "message"),
    [("", "Name one environment"), ("CartPol-v1", "Did you mean CartPole-v1"), ("x --seconds 0", "above 0")],
)
def test_bad_input_gets_one_message(line, message):
    with pytest.raises(ConfigError, match=message):
        command(f"check-env {line}")
