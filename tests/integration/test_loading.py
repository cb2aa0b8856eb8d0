"""Getting policies back, and the Python interface."""

import os
import sys
from pathlib import Path

import gymnasium as gym
import lightning
import numpy as np
import pytest
import torch

import lightning_rl
from lightning_rl import load_policy
from lightning_rl.errors import CheckpointError
from lightning_rl.runs.folder import RunFolder
from tests.support.helpers import command, fit, same_weights, weights
from tests.support.processes import CONTEXT, start
from tests.support.user_code import CARTPOLE, TINY_PPO

SHORT = f"{CARTPOLE} --steps 32"


def policy_weights(folder):
    named = weights(folder).items()
    return {name.removeprefix("policy."): value for name, value in named if name.startswith("policy.")}


def test_a_policy_loads_from_a_folder_a_file_and_an_mlflow_run(tracking_uri):
    folder = fit(SHORT)
    command("sync run")
    run_id, expected = folder.read_summary()["mlflow_run_id"], policy_weights(folder)
    best = load_policy("run", checkpoint="best")
    for source in ("run", folder.last, folder.policy, run_id):
        loaded = load_policy(source).state_dict()
        assert all(torch.equal(loaded[name], expected[name]) for name in expected)
    assert same_weights(best, load_policy(folder.best))
    assert same_weights(best, load_policy(run_id, checkpoint="best"))
    for source, message in (("rnu", "Did you mean run"), ("0" * 32, "Cannot get"), (".", "no checkpoint")):
        with pytest.raises(CheckpointError, match=message):
            load_policy(source)


def act(run, observations, pipe):
    pipe.send(load_policy(run).predict(observations)[0])


def test_observations_offset_by_1000_mean_the_same_in_a_new_process():
    quickly = "--steps 1600 --model.lr 0.02 --model.gamma 0 --eval.every 0"
    fit(f"{TINY_PPO} {quickly} --data.env tests.support.user_code:Offset")
    observations = 1000 + np.array([[-2, 0], [-1, 1], [1, 1], [2, 0]], np.float32)
    ours, theirs = CONTEXT.Pipe()
    process = start(act, "run", observations, theirs)
    theirs.close()
    assert ours.recv().tolist() == [0, 0, 1, 1]
    process.join()


class Payload:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def test_loading_never_unpickles():
    folder = fit(SHORT)
    torch.save(torch.load(folder.last, weights_only=True) | {"extra": Payload()}, folder.last)
    for load in (
        lambda: load_policy("run"),
        lambda: fit(SHORT),
        lambda: fit(f"{SHORT} --init_from run", "b"),
    ):
        with pytest.raises(CheckpointError, match="pickled objects"):
            load()
    assert not Path("unpickled").exists()


@pytest.mark.parametrize("place", ["class", "encoder"])
def test_code_that_a_file_names_is_imported_only_when_trusted(place, monkeypatch):
    module = f"named_{place}"
    Path(f"{module}.py").write_text(
        "from lightning_rl.policies.stochastic import StochasticPolicy\n"
        "from tests.support.user_code import Encoder\n"
    )
    monkeypatch.syspath_prepend(Path.cwd())
    saved = torch.load(fit(SHORT).last, weights_only=True)
    if place == "class":
        saved["policy"]["class"] = f"{module}.StochasticPolicy"
    else:
        saved["policy"]["options"]["encoder"] = f"{module}.Encoder"
    torch.save(saved, "theirs.ckpt")
    with pytest.raises(CheckpointError, match="trust_code"):
        load_policy("theirs.ckpt")
    fit(f"{SHORT} --init_from theirs.ckpt", "warm")
    assert module not in sys.modules
    load_policy("theirs.ckpt", trust_code=True)
    assert module in sys.modules


def test_another_programs_checkpoint_is_refused():
    torch.save({"state_dict": {}}, "other.ckpt")
    with pytest.raises(CheckpointError, match="not written by lightning_rl"):
        load_policy("other.ckpt")


@pytest.mark.parametrize("line", [SHORT, f"{SHORT} --model.recurrent true --data.env Pendulum-v1"])
def test_stable_baselines3_evaluates_a_loaded_policy(line):
    evaluation = pytest.importorskip("stable_baselines3.common.evaluation")
    env = gym.make(fit(line).read_config()["data"]["env"], max_episode_steps=5)
    _, lengths = evaluation.evaluate_policy(
        load_policy("run"), env, 2, return_episode_rewards=True, warn=False
    )
    assert lengths == [5, 5]


@pytest.mark.parametrize("ours", [True, False], ids=["our callbacks", "no callbacks"])
def test_a_stock_trainer_trains_and_its_checkpoint_loads(ours):
    callbacks = [lightning_rl.Evaluation(episodes=1), lightning_rl.RunRecord(), lightning_rl.Checkpoints()]
    trainer, model = lightning.Trainer(callbacks=callbacks if ours else []), lightning_rl.PPO(epochs=1)
    trainer.fit(model, lightning_rl.EnvDataModule("CartPole-v1", num_envs=8, steps=1024))
    assert model.clock.env_steps == 1024
    path = RunFolder(".").last if ours else trainer.checkpoint_callback.best_model_path
    policy = load_policy(path)
    assert same_weights(policy, model.policy)
    assert same_weights(lightning_rl.PPO.load_from_checkpoint(path), model)
    env = gym.make("CartPole-v1")
    action, state = policy.predict(env.reset(seed=0)[0], state=None, episode_start=None, deterministic=True)
    assert env.action_space.contains(action)
    assert state is None
