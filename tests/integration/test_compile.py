"""Compiled steps come from the same source as eager ones, and must behave like them."""

import logging
import shutil

import pytest
import torch

from lightning_rl import DQN, PPO, PQN, SAC, TD3, TQC, CrossQ, FlashSAC, PolicyGradient
from lightning_rl.backend.compilation import Compiled
from tests.support.helpers import fit, same_weights, traced_only, train, weights

needs_compiler = pytest.mark.skipif(shutil.which("c++") is None, reason="no C++ compiler")
REPLAY = {"warmup_steps": 16, "buffer_size": 100}
CASES = {
    "ppo": (
        PPO,
        "CartPole-v1",
        {"epochs": 2, "batch_size": 8, "lr_schedule": "linear", "clip_schedule": "linear"},
        {},
    ),
    "recurrent": (
        PPO,
        "Pendulum-v1",
        {"epochs": 2, "recurrent": True, "sequence_length": 4, "frame_stack": 2, "kl_target": 0.01},
        {},
    ),
    "pg": (PolicyGradient, "Pendulum-v1", {"value_steps": 2}, {}),
    "dqn": (DQN, "CartPole-v1", {"prioritized": True, "target_every": 3}, REPLAY),
    "sac": (
        SAC,
        "Pendulum-v1",
        {"batch_size": 16, "auto_reward_scale": True, "noise_correlation": 0.5},
        REPLAY,
    ),
    "discrete sac": (
        SAC,
        "CartPole-v1",
        {"batch_size": 16, "critic_count": 3, "layer_norm": True, "dropout": 0.1},
        REPLAY,
    ),
    "tqc": (TQC, "Pendulum-v1", {"batch_size": 16, "quantiles": 5}, REPLAY),
    "crossq": (
        CrossQ,
        "Pendulum-v1",
        {"batch_size": 16, "critic_hidden": [8], "renormalize_after": 8},
        REPLAY,
    ),
    "flashsac": (
        FlashSAC,
        "Pendulum-v1",
        {"batch_size": 16, "width": 4, "critic_width": 4, "blocks": 1},
        REPLAY,
    ),
    "pqn": (PQN, "CartPole-v1", {"epochs": 2, "minibatches": 2}, {}),
    "td3": (TD3, "Pendulum-v1", {"batch_size": 16}, REPLAY),
}


def trained(name, accelerator="cpu", data=None, **more):
    kind, env, options, replay = CASES[name]
    model = kind(lr=0.003, **({} if kind is FlashSAC else {"hidden": [8]}), **options, **more)
    train(
        model,
        env,
        48,
        num_envs=2,
        rollout_steps=8,
        trainer={"accelerator": accelerator, "devices": 1},
        **replay,
        **(data or {}),
    )
    return model


def assert_compiles_to_the_eager_result(name, caplog, **options):
    with caplog.at_level(logging.WARNING, "lightning_rl"):
        compiled = trained(name, compile=True, **options)
    assert "Could not compile" not in caplog.text
    eager = trained(name, **options)
    assert not same_weights(
        compiled, eager
    )  # Other kernels round differently; equal bits would mean a fallback.
    torch.testing.assert_close(weights(compiled), weights(eager), atol=1e-4, rtol=1e-3)


@pytest.mark.heavy
@pytest.mark.parametrize("name", CASES)
def test_the_traced_graph_gives_the_eager_result(name, caplog):
    with traced_only():
        assert_compiles_to_the_eager_result(name, caplog)


@needs_compiler
@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_the_compiled_graph_gives_the_eager_result(name, caplog):
    assert_compiles_to_the_eager_result(name, caplog)


@pytest.mark.heavy
@needs_compiler
def test_a_compiled_run_resumes_exactly(caplog):
    line = "--model SAC --model.hidden [] --model.batch_size 8 --model.compile true --data.env Pendulum-v1"
    line += " --data.warmup_steps 10 --data.buffer_size 100 --eval.every 0"
    whole = fit(f"{line} --steps 30", "whole")
    fit(f"{line} --steps 17", "parts")
    assert same_weights(whole, fit(f"{line} --steps 30", "parts"))
    assert "Could not compile" not in caplog.text


@pytest.mark.heavy
@needs_compiler
def test_a_graph_that_was_compiled_before_comes_from_the_cache_and_uses_its_own_tensors():
    from torch._dynamo.utils import counters

    def add_to(total):
        hits = counters["inductor"]["fxgraph_cache_hit"]
        Compiled(lambda x: [total.add_(x).sum()], "the update")(torch.ones(3))
        return counters["inductor"]["fxgraph_cache_hit"] - hits

    first, second = torch.zeros(3), torch.ones(3)
    add_to(first)
    assert add_to(second) == 1
    assert (first.tolist(), second.tolist()) == ([1] * 3, [2] * 3)


def test_without_a_compiler_it_says_so_and_runs_eagerly(caplog):
    from torch._inductor import config

    total = torch.zeros(3)
    step = Compiled(lambda x: [(total.add_(1) * x.cos() * 1.2345).sum()], "the update")
    with config.patch({"cpp.cxx": ("no-such-compiler",), "force_disable_caches": True}):
        results = [step(torch.zeros(3))[0].item() for _ in range(2)]
    assert results == pytest.approx([3.7035, 7.407])
    assert caplog.text.count("Could not compile the update, so it runs eagerly") == 1
