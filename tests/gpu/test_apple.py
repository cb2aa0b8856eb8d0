"""On Apple Silicon, where a stock Trainer takes MPS."""

import re

import lightning
import pytest
import torch
from lightning.fabric.accelerators import MPSAccelerator

from lightning_rl import PPO, ConfigError, EnvDataModule
from tests.support.helpers import ROOT, fit, same_weights, train

NOTICE = "so this Trainer now uses the CPU"


@pytest.fixture(autouse=True)
def apple_silicon(monkeypatch):
    monkeypatch.setattr(MPSAccelerator, "is_available", staticmethod(lambda: True))
    assert lightning.Trainer(logger=False).strategy.root_device.type == "mps"


@pytest.mark.heavy
def test_the_readmes_example_runs_on_the_cpu_and_says_so(caplog):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.S)
    exec(example.replace("num_envs=8", "num_envs=8, steps=64, rollout_steps=8"), names := {})
    assert names["action"] in (0, 1) and names["trainer"].lightning_module.clock.updates
    assert caplog.text.count(NOTICE) == 1


@pytest.mark.filterwarnings("ignore:GPU available but not used")
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_it_learns_what_a_trainer_on_the_cpu_does(precision):
    def trained(accelerator):
        options = {"accelerator": accelerator, "precision": precision}
        return train(PPO(hidden=[8], epochs=1), "CartPole-v1", 32, trainer=options, rollout_steps=4)

    trainer = trained("auto")
    assert trainer.strategy.root_device == torch.device("cpu")
    assert same_weights(trainer.lightning_module, trained("cpu").lightning_module)


def test_a_trainer_that_only_tests_moves_too(caplog):
    trainer = lightning.Trainer(logger=False, enable_progress_bar=False)
    assert trainer.test(PPO(hidden=[8]), EnvDataModule("CartPole-v1"), verbose=False)[0]
    assert NOTICE in caplog.text


def test_the_command_line_refuses_mps_when_it_is_asked_for():
    with pytest.raises(ConfigError, match="must be cpu or a CUDA GPU"):
        fit("--model PPO --data.env CartPole-v1 --trainer.accelerator mps")
