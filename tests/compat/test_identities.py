"""The names that stored files hold, which stay wherever the code moves."""

import copy
import hashlib
import importlib
import pkgutil

import gymnasium as gym
import pytest
import torch
from gymnasium.envs.registration import EnvSpec
from torch import nn

import lightning_rl as rl
from lightning_rl import kit
from lightning_rl.algorithms.dreamer.laprop import LaProp
from lightning_rl.config.registry import ALGORITHMS, CALLBACKS, POLICIES, policy_name
from lightning_rl.core.optimizer_state import make_resumable
from lightning_rl.runs.checkpoint_io import read_checkpoint
from tools.store_runs import STORED

#: A digest of each algorithm's parameters in its optimisers' order, by which format 1 holds their state.
ORDERS = {
    "PPO": "2cf41c0d",
    "PolicyGradient": "72bc908b",
    "DQN": "5766f266",
    "SAC": "e1c72051",
    "TD3": "bed9451e",
    "DreamerV3": "aa771fa7",
    "BC": "78580e9a",
    "AWAC": "30bcb375",
    "IQL": "27514b56",
    "MetaAWAC": "5cfc8e94",
    "VAE": "45a37a1e",
}


@pytest.mark.parametrize("name", POLICIES)
def test_a_policys_stored_name_is_written_and_can_be_imported(name):
    module, _, member = name.rpartition(".")
    kind = getattr(importlib.import_module(module), member)
    assert kind is pkgutil.resolve_name(POLICIES[name]) and policy_name(kind) == name


@pytest.mark.parametrize(
    "entry", ["bits:BitFlip", "catch:Catch", "lock:Lock", "point:Point", "reach:Reach", "rooms:Rooms"]
)
def test_a_data_sets_environment_is_recovered_from_the_entry_point_that_format_1_gave_it(entry):
    env = gym.make(EnvSpec("Stored-v0", f"lightning_rl.envs.{entry}"))
    assert type(env.unwrapped) is type(gym.make(f"LightningRL/{entry.partition(':')[2]}-v0").unwrapped)


def test_stored_callbacks_and_datamodules_have_the_keys_of_present_ones():
    saved = [read_checkpoint(path) for path in STORED.glob("format_*/runs/*/checkpoints/last.ckpt")]
    stored = {key for checkpoint in saved for key in checkpoint["callbacks"]}
    kinds = [pkgutil.resolve_name(section.callback) for section in CALLBACKS.values()]
    assert len(stored) >= 8 and stored <= {object.__new__(kind).state_key for kind in kinds}
    assert all({rl.EnvDataModule.__qualname__, rl.OfflineDataModule.__qualname__} & set(x) for x in saved)


@pytest.mark.parametrize("name", ORDERS)
def test_the_order_of_parameters_is_format_1s(name):
    model = pkgutil.resolve_name(ALGORITHMS[name])()
    model.build(rl.EnvDataModule("CartPole-v1" if name == "DQN" else "Pendulum-v1").probe_spaces())
    names, made = {param: key for key, param in model.named_parameters()}, model.configure_optimizers()
    groups = [optimizer.param_groups for optimizer in (made if isinstance(made, list) else [made])]
    order = [[names[param] for group in own for param in group["params"]] for own in groups]
    assert hashlib.sha256(str(order).encode()).hexdigest()[:8] == ORDERS[name]


@pytest.mark.parametrize("kind", [kit.Adam, torch.optim.Adam, LaProp])
def test_an_optimisers_state_follows_its_parameters_names_when_their_order_changes(kind):
    def step(module, optimizer):
        (module["a"].sum() ** 2 + 100 * module["b"].exp().sum() + module["c"].sum()).backward()
        optimizer.step()
        optimizer.zero_grad()

    torch.manual_seed(0)
    first = nn.ParameterDict({"a": torch.randn(2), "b": torch.randn(2), "c": torch.randn(3)})
    make_resumable(optimizer := kind(first.values(), 0.1), first)
    step(first, optimizer)
    second = copy.deepcopy(first)
    make_resumable(reordered := kind([second[name] for name in "cba"], 0.1), second)
    reordered.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    step(first, optimizer)
    step(second, reordered)
    torch.testing.assert_close(second.state_dict(), first.state_dict(), rtol=0, atol=1e-7)
