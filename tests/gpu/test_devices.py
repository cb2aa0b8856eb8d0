"""Every algorithm and extension trains on a GPU, is evaluated, saves, resumes, and opens on the CPU."""

import shlex
import shutil

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

from lightning_rl import load_policy
from lightning_rl.backend.ranks import Ranks
from lightning_rl.cli import fit as fit_command
from lightning_rl.config.layers import read_request
from lightning_rl.config.registry import ALGORITHMS
from lightning_rl.runs.folder import RunFolder
from tests.integration.test_combinations import ADDED, command_line
from tests.support.groups import ENV as GROUPED
from tests.support.helpers import fit, weights
from tests.support.read_backs import as_if_captured
from tools.combinations import EXTENSIONS, Combination

RECURRENT = "--model.recurrent true --model.memory_size 4"
NORMALISED = "--model.normalize_observations true"
RESIDENT = "--data.buffer_device model"
GROUPS = f"--data.env {GROUPED} --model.actor_obs [seen] --model.critic_obs [seen,secret] {NORMALISED}"
#: The algorithm, its source of data, the actions, the observations, any extensions; and further options.
CASES = {
    "PPO local mixed nested icm ewc": f"{NORMALISED} --model.lr_schedule adaptive",
    "PPO local masked vector rnd": f"{RECURRENT} --model.frame_stack 2 --model.kl_target 0.01",
    "PPO local discrete image episodic dm": "--model.normalize_rewards true --model.lr_schedule linear",
    "PPO local bounded groups": GROUPS,
    "PPO async bounded vector": "--eval.background true",
    "PolicyGradient local unbounded vector landmarks": "",
    "DQN local masked image icm": "--model.prioritized true --model.n_step 3 --model.frame_stack 2",
    "DQN local discrete vector": f"--model.prioritized true {RESIDENT}",
    "DQN local masked nested goals": f"--model.n_step 3 --model.frame_stack 2 {RESIDENT}",
    "SAC local bounded nested goals rnd": "--model.auto_reward_scale true --model.noise_correlation 0.5",
    "SAC local bounded vector icm ewc": f"--model.n_step 3 {NORMALISED} {RESIDENT}",
    "SAC local bounded groups": GROUPS,
    "SAC local mixed vector": "--model.critic_count 3 --model.layer_norm true --model.dropout 0.1",
    "SAC local masked vector": "--model.policy_delay 2",
    "TQC local bounded vector": RESIDENT,
    "CrossQ local bounded groups": GROUPS,
    "FlashSAC local bounded nested goals": "",
    "PQN local masked image": "--model.frame_stack 2",
    "TD3 local bounded image vae": "",
    "TD3 prefill bounded vector": f"{NORMALISED} {RESIDENT}",
    "DreamerV3 local masked nested": "--report.every 256",
    "DreamerV3 local bounded image": f"--report.every 256 {RESIDENT}",
    "Distillation local bounded vector": RECURRENT,
    "RandomAgent local mixed vector distance locomotion": "",
    "Distance local discrete image": "",
    "Locomotion local bounded vector": "",
    "AWAC prefill bounded vector": "--data.pretrain_updates 2",
    "IQL dataset bounded nested": NORMALISED,
    "BC dataset masked vector": "",
    "MetaAWAC dataset bounded vector": "--meta.sizes [2]",
    "VAE dataset bounded image": "",
}
NEVER_COMPILED = {"RandomAgent", "Distance", "Locomotion"}
ON_GPU = "--trainer.accelerator gpu --trainer.devices 1"
SHORTER = "--steps 512 --checkpoint.every 384 --trainer.enable_progress_bar false"


def test_the_cases_hold_every_algorithm_and_extension():
    assert {word for case in CASES for word in case.split()} >= {*ALGORITHMS, *EXTENSIONS}


@pytest.fixture(autouse=True)
def averages_on_the_device(monkeypatch):
    """Ranks on GPUs exchange tensors through NCCL, which takes none from the host."""

    def mean_each(ranks, values):
        assert all(value.is_cuda for value in values)
        return values

    monkeypatch.setattr(Ranks, "mean_each", mean_each)
    monkeypatch.setattr(Ranks, "mean", lambda ranks, value: mean_each(ranks, [value])[0])


def line_for(case):
    algorithm, source, actions, observations, *extensions = case.split()
    words = shlex.split(
        command_line(Combination(algorithm, source, actions, tuple(extensions)), observations)
    )
    if observations == "groups":
        del words[(place := words.index("--data.env_kwargs")) : place + 2]
    return f"{shlex.join(words)} {CASES[case]} {SHORTER * (source != 'dataset')}"


@pytest.mark.heavy
@pytest.mark.parametrize("case", CASES)
def test_a_run_keeps_to_its_device_and_resumes(case, real_gpu):
    if case.startswith("Distillation"):
        fit(
            f"{command_line(Combination('PPO', 'local', 'bounded'), 'vector')} --steps 128 {ON_GPU}",
            "teacher",
        )
    line = f"{line_for(case)} {ON_GPU}"
    line += " --model.compile true" * (case.split()[0] not in NEVER_COMPILED)
    whole, copy = RunFolder("whole"), RunFolder("copy")

    def keep(trainer, model, *args):
        assert all(part.is_cuda for part in (*model.parameters(), *model.buffers()))
        if model.clock.step == (10 if model.clock.offline else 384):
            shutil.copytree(whole.path, copy.path)

    request = read_request(shlex.split(f"--mlflow.enabled false --run_dir whole {line}"))
    with as_if_captured():
        summary = fit_command.fit(request, [LambdaCallback(on_train_batch_start=keep)])
        assert summary["status"] == "finished" and summary["updates"] and copy.last.exists()
        assert all(summary["metrics"][ADDED[name][1]] for name in case.split()[4:])
        fit(line, "copy")
    # CUDA adds some gradients in no fixed order.
    torch.testing.assert_close(weights(copy), weights(whole), rtol=1e-3 * real_gpu, atol=1e-4 * real_gpu)
    assert load_policy("copy").device.type == "cpu"
