"""Wherever weights, data and environments meet, the parts of a Dict are matched by name."""

import functools
import json

import gymnasium as gym
import numpy as np
import pytest
import torch

import lightning_rl as rl
from tests.parts import Arm, Gates
from tests.support.helpers import Watch, same_weights, train
from tests.support.offline import train_offline
from tests.support.readings import READINGS, STORED, answers, options

SMALL = {"num_envs": 2, "rollout_steps": 8}
FLIPPED = {"flipped": True}


def score(policy, env, **kwargs):
    return np.mean([e.total_reward for e in rl.evaluate_policy(policy, functools.partial(env, **kwargs), 5)])


def clone(dataset, **data):
    model = rl.BC(hidden=[16], lr=0.02, batch_size=32)
    train_offline(model, dataset, 150, **data).save_checkpoint("clone.ckpt")
    return model.policy


@pytest.mark.parametrize("recorded", [False, True])
@pytest.mark.parametrize("named", [{}, {"env": Arm}, {"env": Arm, "env_kwargs": FLIPPED}])
def test_a_clone_of_recorded_data_acts_and_records_in_either_order(recorded, named):
    rl.record("data", lambda: Arm(recorded), [Arm.expert], episodes=40)
    policy = clone("data", **named)
    assert (
        -1 < score(policy, Arm) == score(policy, Arm, flipped=True)
    )  # With the parts swapped, it is about −7.
    for flipped in (False, True):
        again = rl.record(f"again_{flipped}", functools.partial(Arm, flipped), [policy], episodes=4)
        assert np.mean([episode.rewards.sum() for episode in again]) > -1


@pytest.mark.parametrize("online", [False, True])
def test_a_warm_start_takes_the_weights_of_each_part_and_its_run_resumes(online):
    rl.record("data", Arm, [Arm.expert], episodes=40)
    rl.record("flipped", lambda: Arm(True), episodes=4)
    source = clone("data")

    def run(*callbacks, **how):
        callbacks = [rl.WarmStart("clone.ckpt", "policy.*"), *callbacks]
        model = rl.AWAC(hidden=[16], lr=1e-6, batch_size=4)
        if online:
            train(model, Arm, 48, callbacks, env_kwargs=FLIPPED, warmup_steps=32, **SMALL, **how)
        else:
            train_offline(model, "flipped", 20, callbacks, **how)
        return model

    whole = run(Watch({1: lambda trainer: trainer.save_checkpoint("half.ckpt")}))
    assert score(whole.policy, Arm, flipped=True) == pytest.approx(score(source, Arm), abs=0.01)
    assert same_weights(run(ckpt_path="half.ckpt"), whole)


def test_a_warm_start_names_parts_that_it_cannot_match(caplog):
    def renamed():
        space = gym.spaces.Dict(angle=Arm().observation_space["angle"], pace=Arm().observation_space["speed"])
        return gym.wrappers.TransformObservation(Arm(), lambda x: x | {"pace": x["speed"]}, space)

    train(rl.PPO(epochs=1), Arm, 16, **SMALL).save_checkpoint("run.ckpt")
    train(rl.PPO(epochs=1), renamed, 16, [rl.WarmStart("run.ckpt")], **SMALL)
    assert "has the parts speed, angle, and this run has angle, pace" in caplog.text


@pytest.mark.usefixtures("quick_workers")
@pytest.mark.parametrize(
    ("kind", "env", "data"),
    [
        (lambda: rl.PPO(epochs=1), Arm, {}),
        (lambda: rl.PPO(epochs=1), Gates, {}),
        (lambda: rl.DQN(batch_size=4), Gates, {"warmup_steps": 8}),
        (lambda: rl.SAC(hidden=[4], batch_size=4, frame_stack=2), Arm, {"warmup_steps": 8}),
        (lambda: rl.PPO(epochs=1), Arm, {"runners": rl.Runners(1)}),
    ],
)
def test_a_run_resumes_exactly_after_its_environment_reorders_its_keys(kind, env, data, caplog):
    def run(*callbacks, flipped=False, **how):
        callbacks = [rl.Exploration("icm", hidden=[4]), rl.Evaluation(episodes=1), *callbacks]
        train(model := kind(), lambda: env(flipped=flipped), 64, callbacks, **SMALL, **data, **how)
        return model

    whole = run(Watch({2: lambda trainer: trainer.save_checkpoint("half.ckpt")}))
    assert same_weights(run(ckpt_path="half.ckpt", flipped=True), whole)
    assert "could not be restored" not in caplog.text


def test_a_model_that_is_built_trains_on_in_the_other_order():
    def run(**data):
        train(model := rl.PPO(epochs=1), Gates, 16, **SMALL)
        train(model, Gates, 32, **SMALL, **data)
        return model

    flipped, env = run(env_kwargs=FLIPPED), Gates(flipped=True)
    assert same_weights(flipped, run())
    assert flipped.policy.predict(env.reset(seed=0)[0], action_masks=env.mask())[0] == env.open


@pytest.mark.parametrize("env", [Arm, Gates])
def test_tasks_and_a_vectors_copies_may_differ_in_their_order(env):
    def run(env, **data):
        train(model := rl.PPO(epochs=1), env, 48, **SMALL, **data)
        return model

    assert same_weights(*(run(env, tasks=[{}, {"kwargs": {"flipped": flag}}]) for flag in (False, True)))
    vectors = (
        lambda flag=flag: gym.vector.SyncVectorEnv([env, lambda: env(flipped=flag)]) for flag in (False, True)
    )
    assert same_weights(*map(run, vectors))


def test_a_navigator_and_a_lent_network_join_runs_of_either_order():
    sizes = {"hidden": [4], "features": 2, "buffer_size": 300, "batch_size": 4}
    both = [rl.DistanceLearning(**sizes, near=2, far=2), rl.LocomotionLearning(**sizes)]
    train(rl.RandomAgent(), Arm, 128, both, num_envs=2, rollout_steps=64).save_checkpoint("a.ckpt")
    lent = [rl.LocomotionLearning("a.ckpt", **sizes, updates_per_step=0)]
    train(rl.RandomAgent(), Arm, 16, lent, env_kwargs=FLIPPED, **SMALL).save_checkpoint("b.ckpt")
    own = [rl.LocomotionLearning(**sizes)]
    train(rl.RandomAgent(), Arm, 16, own, env_kwargs=FLIPPED, **SMALL).save_checkpoint("c.ckpt")

    def act(locomotion):
        navigator = rl.load_navigator("a.ckpt", locomotion)
        navigator.set_goal(Arm().reset(seed=1)[0])
        return navigator.predict(Arm().reset(seed=2)[0])[0]

    assert act("b.ckpt") == act("a.ckpt") and list(act("c.ckpt")) == ["push", "turn"]


@pytest.mark.parametrize("name", READINGS)
def test_a_policy_from_before_the_rules_changed_acts_evaluates_and_resumes_as_it_did(name):
    path, env = STORED / f"{name}.ckpt", READINGS[name]
    expected = json.loads(path.with_suffix(".json").read_text())
    assert answers(rl.load_policy(path), env) == pytest.approx(expected["before"], abs=1e-5)
    model = rl.PPO(**options["model"])
    train(model, env, 64, ckpt_path=path, **options["data"])
    assert answers(model.policy, env) == pytest.approx(expected["after"], abs=1e-3)
    train(
        warm := rl.PPO(**options["model"] | {"lr": 1e-9}),
        env,
        16,
        [rl.WarmStart(str(path))],
        **options["data"] | {"action_masks": False},
    )
    saved = torch.load(path, weights_only=True)["state_dict"]
    torch.testing.assert_close(warm.policy.head.layers[0].weight, saved["policy.head.layers.0.weight"])
