"""What only a real GPU can show: compiled kernels, CUDA graphs, bf16, and learning with them."""

import functools

import numpy as np
import pytest
import torch

from lightning_rl import evaluate_policy
from tests.integration.test_compile import CASES, assert_compiles_to_the_eager_result
from tests.learning.test_algorithms import SETUPS
from tests.support.envs import Match
from tests.support.helpers import fit, train, weights

pytestmark = pytest.mark.gpu
DREAMER = (
    "--model DreamerV3 --model.batch_size 2 --model.length 4 --model.horizon 2 --model.deter 8 "
    "--model.hidden 8 --model.latents 2 --model.classes 2 --model.layers 1 --model.bins 5 --report.every 0"
)
REPLAYING = "--data.env Pendulum-v1 --data.num_envs 2 --data.rollout_steps 4 --data.warmup_steps 16 "
REPLAYING += "--data.buffer_size 100 --data.buffer_device model --ratio.updates_per_step 0.25 --eval.every 0"


@pytest.fixture(autouse=True)
def all_is_compiled(caplog):
    yield
    assert not [x.message for x in caplog.get_records("call") if "Could not compile" in x.message]


def on(device):
    return f"--trainer.accelerator {device} --trainer.devices 1"


def test_compiled_dreamer_has_the_eager_losses(device):
    def losses(compiled):
        run = fit(f"{DREAMER} {REPLAYING} {on(device)} --steps 48 --model.compile {compiled}", compiled)
        assert run.read_summary()["updates"] > 4  # The third is captured, and later ones are replayed.
        return {name: x for name, x in run.read_summary()["metrics"].items() if name.startswith("loss/")}

    assert losses("true") == pytest.approx(losses("false"), rel=1e-2, abs=1e-3)


@pytest.mark.parametrize(
    "name", ["ppo", "recurrent", "dqn", "sac", "discrete sac", "tqc", "crossq", "flashsac", "pqn"]
)
def test_a_compiled_update_gives_the_eager_result(name, device, caplog):
    data = {"buffer_device": "model"} if CASES[name][3] else {}
    assert_compiles_to_the_eager_result(name, caplog, accelerator=device, data=data)


def test_a_compiled_run_resumes(device):
    line = (
        f"--model TD3 --model.hidden [8] --model.batch_size 8 --model.compile true {REPLAYING} {on(device)}"
    )
    whole = fit(f"{line} --steps 96", "whole")
    fit(f"{line} --steps 56", "parts")
    torch.testing.assert_close(
        weights(fit(f"{line} --steps 96", "parts")), weights(whole), rtol=1e-3, atol=1e-4
    )


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("name", ["ppo", "dqn", "sac", "td3"])
def test_the_known_answer_is_learned(name, precision, device):
    make, continuous, steps, data = SETUPS[name]
    env, options = functools.partial(Match, continuous), {"accelerator": device, "precision": precision}
    train(model := make(), env, steps, trainer=options | {"devices": 1}, **data)
    assert np.mean([episode.total_reward for episode in evaluate_policy(model.policy, env)]) > 0.8


def test_ppo_learns_on_a_simulator(device):
    def reward(steps):
        line = f"--config ppo/batched --model.hidden [64,64] --data.num_envs 256 --steps {steps} --seed 0"
        run = fit(f"{line} --data.env_kwargs.device {device} {on(device)} --eval.video never", str(steps))
        return run.read_summary()["metrics"]["eval/return"]

    assert reward(250_000) > 1.5 * reward(1)
