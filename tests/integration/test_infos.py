"""The environment's own numbers: success, and the keys of `info` that a pattern names."""

import functools

import gymnasium as gym
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from torchrl.data import Binary, Unbounded
from torchrl.envs import GymWrapper, SerialEnv, Transform, TransformedEnv

import lightning_rl as rl
from lightning_rl.envs.infos import SUCCESS, keep_reports
from lightning_rl.errors import ConfigError
from lightning_rl.runs.checkpoint_io import read_checkpoint
from lightning_rl.runs.journal import read_curve
from tests.support.habits import Reporter
from tests.support.helpers import command, fit, train

HABITS = "tests.support.habits"
FLAGS = "--model PPO --model.hidden [4] --data.num_envs 1 --data.rollout_steps 12"


def vector(mode):
    return gym.vector.VectorWrapper(SyncVectorEnv([Reporter] * 2, autoreset_mode=mode))


def wrapped():
    return GymWrapper(Reporter())


FORMS = {
    "copies": (Reporter, {}),
    "the other key": (functools.partial(Reporter, "success"), {}),
    "processes": (Reporter, {"vectorization": "subprocess"}),
    **{mode.value: (functools.partial(vector, mode), {}) for mode in AutoresetMode},
    "torchrl": (wrapped, {}),
    "torchrl batch": (lambda: SerialEnv(2, wrapped), {}),
}


@pytest.mark.heavy
@pytest.mark.usefixtures("quick_workers")
@pytest.mark.parametrize("form", FORMS)
def test_success_and_chosen_numbers_are_logged(form):
    env, options = FORMS[form]
    length = 15 if form == AutoresetMode.NEXT_STEP.value else 12  # Three episodes of each copy.
    options = options | {"info_keys": ["reward_*", "stats.*"], "num_envs": 2, "rollout_steps": length}
    train(model := rl.PPO(hidden=[4]), env, 24, **options)
    own = {name: x for name, x in model.clock.latest.items() if "/log/" in name or "success" in name}
    assert own == {
        "train/success_rate": pytest.approx(1 / 3),
        **{f"train/log/reward_run_{how}": x for how, x in {"mean": 1, "max": 1, "sum": 4}.items()},
        **{f"train/log/stats/speed_{how}": x for how, x in {"mean": 2.5, "max": 4, "sum": 10}.items()},
    }


def test_a_torchrl_environments_own_keys_are_read():
    class Declared(Transform):
        def _call(self, data):
            return data.update({"success": torch.ones(1, dtype=torch.bool), "height": torch.full([1], 2.0)})

        def _reset(self, data, fresh):
            return self._call(fresh)

        def transform_observation_spec(self, spec):
            return spec.update({"success": Binary(1, dtype=torch.bool), "height": Unbounded(1)})

    def make():
        return TransformedEnv(GymWrapper(gym.make("CartPole-v1", max_episode_steps=3)), Declared())

    train(model := rl.PPO(hidden=[4]), make, 6, num_envs=1, rollout_steps=6, info_keys="height")
    assert (model.clock.latest["train/success_rate"], model.clock.latest["train/log/height_sum"]) == (1, 6)


def test_odd_values_are_skipped_and_a_dict_may_hold_itself():
    info, kept = {"success": torch.tensor([True]), "a": "text", "b": [1, 2], "c": None, 3: 4}, {}
    keep_reports(info | {"loop": (loop := {})} | (loop.update(loop=loop) or {}), kept, ("*",))
    assert kept == {SUCCESS: 1, "log/success": 1, "log/3": 4}


def test_from_the_command_line_and_in_evaluate(caplog, capsys):
    folder = fit(
        f"{FLAGS} --data.env {HABITS}:Reporter --steps 12 --data.info_keys [stats,typo] --eval.episodes 1"
    )
    assert read_curve(folder.metrics, "eval/log/stats/speed_max") == [(0, 4), (12, 4)]
    assert "--data.info_keys typo matched no" in caplog.text and "stats matched" not in caplog.text
    command("evaluate run --trust_code --mlflow.enabled false")
    assert "Success: 100.0%" in capsys.readouterr().out


@pytest.mark.parametrize("by", ["training", "evaluation"])
def test_a_run_is_solved_by_its_success_rate(by):
    line = f"{FLAGS} --data.env {HABITS}:Tempted --steps 600 --model.lr 0.05 --solved.at 0.9 --solved.by {by}"
    line += f" --explore.bonus {HABITS}:PayForOne --explore.reward_coef 0"
    summary = fit(f"{line} --solved.metric success_rate").read_summary()
    assert (summary["status"], summary["metrics"]["eval/success_rate"]) == ("solved", 1)
    assert summary["metrics"]["eval/return"] == 0
    with pytest.raises(ConfigError, match="at most 1"):
        fit(f"{line} --eval.metric success_rate --solved.at 90", "percent")


def test_the_best_checkpoint_goes_by_the_chosen_metric():
    line = f"{FLAGS} --data.env {HABITS}:Tempted --steps 120 --model.lr 0.05 --eval.deterministic false"
    by_return, by_success = fit(line, "a"), fit(f"{line} --eval.metric success_rate", "b")
    rates = dict(read_curve(by_success.metrics, "eval/success_rate"))
    assert rates[read_checkpoint(by_return.best)["step"]] == 0
    best = read_checkpoint(by_success.best)
    assert rates[best["step"]] == best["score"] == max(rates.values()) > 0
    assert by_success.read_summary()["best"] == {"step": best["step"], "score": best["score"]}


def test_an_environment_that_never_speaks_of_success_gets_a_notice(caplog):
    folder = fit(f"{FLAGS} --data.env CartPole-v1 --steps 12 --eval.metric success_rate")
    assert folder.read_summary()["metrics"]["eval/success_rate"] == 0 and "`is_success`" in caplog.text


def test_a_torchrl_observation_may_pass_through_a_trainable_weight():
    class Scaled(Transform):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))

        def _call(self, data):
            return data.set("observation", data["observation"] * self.weight)

        def _reset(self, data, fresh):
            return self._call(fresh)

    train(
        model := rl.PPO(hidden=[4]),
        lambda: TransformedEnv(SerialEnv(2, wrapped), Scaled()),
        8,
        rollout_steps=4,
    )
    assert model.clock.latest["train/success_rate"] == 1
