"""Policies and encoders of a user's own come back from a checkpoint."""

import enum
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import nn

from lightning_rl import PPO, CheckpointError, ConfigError, Policy, load_policy
from lightning_rl.kit import StochasticPolicy
from tests.support.helpers import command, fit, same_weights, train

OBSERVATIONS = np.random.default_rng(0).normal(size=(16, 3)).astype(np.float32)


class Wide(StochasticPolicy):
    """Gives its parent other values than it takes, and keeps nothing in `options`."""

    def __init__(self, spaces, hidden=4, squash=torch.tanh, gains=None, **options):
        super().__init__(spaces, [2 * hidden], "relu", **options)
        self.squash, self.gains = squash, gains

    def decide(self, obs, state, first, deterministic):
        action, state = super().decide(obs, state, first, deterministic)
        return self.squash(action + (0 if self.gains is None else self.gains[0][1].sum())), state


class Forwarding(Wide):
    def __init__(self, *args, extra=1, **kwargs):
        super().__init__(*args, **kwargs)
        self.extra = nn.Parameter(torch.zeros(extra))


class Encoder(nn.Sequential):
    def __init__(self, shapes, activation=nn.Tanh):
        super().__init__(nn.Linear(shapes["observation"][0], 5), activation())

    def forward(self, inputs):
        return super().forward(inputs["observation"])


def trained(make=None, **options):
    class Own(PPO):
        def build(self, spaces):
            super().build(spaces)
            if make is not None:
                self.policy = make(spaces, **self.policy_options)

    model = Own(epochs=1, **options)
    train(model, "Pendulum-v1", 16, num_envs=2, rollout_steps=8).save_checkpoint("own.ckpt")
    return model.policy


def assert_acts_alike(loaded, policy):
    assert type(loaded) is type(policy)
    assert same_weights(loaded, policy)
    assert np.array_equal(loaded.predict(OBSERVATIONS)[0], policy.predict(OBSERVATIONS)[0])


@pytest.mark.parametrize(
    "make",
    [
        Wide,
        partial(Wide, hidden=7, squash=torch.sin, gains={0: (None, np.array([0.25, 0.5]))}),
        lambda spaces, **options: Wide(spaces, 7, nn.functional.softsign, **options),
        lambda spaces, **options: Wide(hidden=np.int64(7), spaces=spaces, **options),
        lambda spaces, **options: Forwarding(spaces, 7, extra=3, **options),
    ],
    ids=["defaults", "keywords", "positions", "spaces by name", "*args"],
)
def test_a_subclass_is_rebuilt_with_its_own_arguments(make, caplog):
    policy = trained(make, frame_stack=2)
    assert_acts_alike(load_policy("own.ckpt", trust_code=True), policy)
    assert "load_policy" not in caplog.text


class Mode(enum.Enum):
    FAST = "fast"


class Sizes(NamedTuple):
    width: int


@dataclass(frozen=True)
class Settings:
    sizes: Sizes
    mode: Mode
    folder: Path


class Configured(Wide):
    def __init__(self, spaces, settings, **options):
        super().__init__(spaces, settings.sizes.width, **options)
        self.settings = settings


def test_records_come_back_in_their_own_types():
    trained(partial(Configured, settings=(settings := Settings(Sizes(3), Mode.FAST, Path("a")))))
    assert load_policy("own.ckpt", classes=[Configured, Settings, Sizes, Mode]).settings == settings


def test_a_default_that_changes_later_does_not_change_a_saved_policy(monkeypatch):
    policy = trained(Wide)
    monkeypatch.setattr(Wide.__init__, "__defaults__", (9, torch.tanh, None))
    assert_acts_alike(load_policy("own.ckpt", trust_code=True), policy)


def test_a_class_among_an_encoders_arguments_comes_back_as_a_class():
    policy = trained(encoder=Encoder, encoder_kwargs={"activation": nn.GELU})
    assert_acts_alike(load_policy("own.ckpt", trust_code=True), policy)
    with pytest.raises(CheckpointError, match=r"GELU.*trust_code"):
        load_policy("own.ckpt", classes=[Encoder])


def test_an_argument_that_is_not_data_is_named_and_can_be_given_again(caplog):
    policy = trained(partial(Wide, squash=nn.Softsign()))
    assert "Wide's argument squash is not saved" in caplog.text
    caplog.clear()
    assert_acts_alike(load_policy("own.ckpt", classes=[partial(Wide, squash=nn.Softsign())]), policy)
    assert not caplog.text
    load_policy("own.ckpt", trust_code=True)
    assert "squash was not saved" in caplog.text


def test_a_file_without_the_arguments_says_how_to_give_them():
    class Old(Policy):
        def __init__(self, spaces, width=2, **options):
            super().__init__(spaces, **options)
            self.layer = nn.Linear(self.features, width)

    policy, saved = Old(trained().spaces, 5), torch.load("own.ckpt", weights_only=True)
    saved["policy"], saved["state_dict"] = policy.describe(), policy.state_dict(prefix="policy.")
    del saved["policy"]["arguments"]
    torch.save(saved, "old.ckpt")
    with pytest.raises(CheckpointError, match=r"(?s)functools.partial\(Old.*size mismatch"):
        load_policy("old.ckpt", classes=[Old])
    assert same_weights(load_policy("old.ckpt", classes=[partial(Old, width=5)]), policy)


@pytest.mark.parametrize("role", ["encoder", "policy", "argument"])
def test_a_class_of_the_script_is_warned_of_and_can_be_given(role, caplog):
    parent = {"encoder": Encoder, "policy": Wide, "argument": nn.GELU}[role]
    mine = type("Mine", (parent,), {"__module__": "__main__"})
    options = {
        "encoder": {"encoder": mine},
        "policy": {"make": mine},
        "argument": {"encoder": Encoder, "encoder_kwargs": {"activation": mine}},
    }
    with pytest.MonkeyPatch.context() as script:
        script.setattr(sys.modules["__main__"], "Mine", mine, raising=False)
        policy = trained(**options[role])
        assert_acts_alike(load_policy("own.ckpt", trust_code=True), policy)
    assert "cannot import __main__.Mine" in caplog.text
    for load in (
        partial(load_policy, "own.ckpt", trust_code=True),
        lambda: command("export own.ckpt --trust_code"),
    ):
        with pytest.raises(CheckpointError, match=r"classes=\[Mine\]"):
            load()
    for classes in ([mine], mine, {"Mine": mine}):
        assert_acts_alike(load_policy("own.ckpt", trust_code=role != "encoder", classes=classes), policy)
    with pytest.raises(ConfigError, match="classes and functions themselves"):
        load_policy("own.ckpt", classes=["Mine"])


def test_a_class_inside_a_function_is_warned_of_and_can_be_given(caplog):
    class Local(Wide):
        pass

    policy = trained(Local)
    assert "classes=[Local]" in caplog.text
    assert_acts_alike(load_policy("own.ckpt", classes=[Local]), policy)


def test_giving_the_policys_class_does_not_trust_the_files_encoder():
    trained(Wide, encoder=Encoder)
    with pytest.raises(CheckpointError, match=r"Encoder.*trust_code"):
        load_policy("own.ckpt", classes=[Wide])


def test_evaluate_finds_a_policy_beside_its_algorithm_in_another_folder(monkeypatch, capsys):
    Path("code").mkdir()
    Path("code/wider.py").write_text(
        "from lightning_rl import PPO, kit\n"
        "class Wider(kit.StochasticPolicy):\n"
        "    def __init__(self, spaces, width=4, **options):\n"
        "        super().__init__(spaces, [width], 'relu', **options)\n"
        "class Mine(PPO):\n"
        "    def build(self, spaces):\n"
        "        super().build(spaces)\n"
        "        self.policy = Wider(spaces, 9, **self.policy_options)\n"
    )
    path = list(sys.path)
    monkeypatch.setattr(sys, "path", list(path))
    fit("--model code/wider.py:Mine --data.env CartPole-v1 --data.rollout_steps 4 --steps 32 --eval.every 0")
    sys.path[:] = path
    del sys.modules["wider"]
    command("evaluate run --trust_code --episodes 1 --mlflow.enabled false")
    assert "return" in capsys.readouterr().out.lower()
    assert load_policy("run", trust_code=True).head.layers[0].out_features == 9
