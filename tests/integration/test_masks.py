"""Training, evaluation, `predict` and data sets read one input alike, and a mask is obeyed or refused."""

import functools
import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces as S
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from torchrl.envs import GymWrapper, SerialEnv

import lightning_rl as rl
from lightning_rl import kit
from tests.parts import FORMS, UNIT, Gates
from tests.support.envs import Cue
from tests.support.helpers import Watch, train
from tests.support.offline import train_offline
from tests.support.readings import READINGS, STORED

SMALL = {"num_envs": 2, "rollout_steps": 8}
PLACES = [(form, where) for where in ("method", "info", "observation") for form in FORMS]
PLACES = [
    (form, where)
    for form, where in PLACES
    if (form, where) not in [("list", "observation"), ("numbers", "observation")]
]


def trained(env, **data):
    train(model := rl.PPO(epochs=1), env, 16, **SMALL | data)
    return model.policy


@pytest.mark.parametrize(("form", "where"), PLACES)
def test_every_form_is_obeyed_in_training_prediction_evaluation_and_a_clone(form, where):
    make = functools.partial(Gates, form, where)
    rl.record("data", make, episodes=3)
    train_offline(clone := rl.BC(hidden=[4], batch_size=4), "data", 2)
    envs = [make(), make()]
    shown = [env.reset(seed=seed)[0] for seed, env in enumerate(envs)]
    batch = gym.vector.utils.create_empty_array(envs[0].observation_space, 2)
    batch = gym.vector.utils.concatenate(envs[0].observation_space, shown, batch)
    masks = [None] * 2 if where == "observation" else [env.mask() for env in envs]
    for policy in (trained(make), clone.policy):
        assert policy.predict(shown[0], action_masks=masks[0])[0] == envs[0].open
        actions = policy.predict(batch, action_masks=(masks[0] is not None and masks) or None)[0]
        assert [{key: part[at] for key, part in actions.items()} for at in (0, 1)] == [
            env.open for env in envs
        ]
        for flipped in (False, True):
            assert rl.evaluate_policy(policy, functools.partial(make, flipped), 2)[0].total_reward == 3


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize(("form", "where"), [x for x in PLACES if x[0] in ("flat", "tuple", "dict")])
def test_a_wrapped_vector_environments_masks_are_obeyed(form, where, mode):
    def make():
        return VectorWrapper(SyncVectorEnv([lambda: Gates(form, where)] * 2, autoreset_mode=mode))

    train(rl.DQN(batch_size=4), make, 40, [watch := Watch()], warmup_steps=16, **SMALL)
    assert {episode.total_reward for episode in watch.episodes} == {3}


@pytest.mark.heavy
@pytest.mark.parametrize("wrap", [VectorWrapper, lambda vector: vector])
def test_masks_are_fetched_from_the_users_own_workers(wrap):
    train(rl.PPO(epochs=1), lambda: wrap(AsyncVectorEnv([Gates] * 2)), 32, [watch := Watch()], **SMALL)
    assert {episode.total_reward for episode in watch.episodes} == {3}


class Fixed(Cue):
    def __init__(self, mask, action_space=None):
        super().__init__(action_space=action_space or S.MultiDiscrete([3, 4]), score=lambda *_: 0)
        self.action_masks = mask


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ([[1, 0, 0, 0], [0, 1, 0]], r"parts of \[4, 3\] entries, but the choices have \[3, 4\]"),
        (np.array([0, -np.inf, 0, 0, -np.inf, 0, 0]), "true or 1 for a valid option"),
        (np.array([1, np.nan, 0, 0, 1, 0, 0]), "true or 1 for a valid option"),
        (np.ones(6), "6 entries for 7 options"),
        ({"lane": [1, 0, 0]}, "has a part 'lane'"),
        ([[0, 0, 0], [0, 1, 0, 0]], "allows nothing"),
    ],
)
def test_training_and_predict_refuse_the_same_masks(mask, message):
    with pytest.raises(rl.TrainingError, match=message):
        trained(lambda: Fixed(mask))
    with pytest.raises(ValueError, match=message):
        trained(lambda: Fixed(np.ones(7))).predict([1.0], action_masks=mask)


@pytest.mark.parametrize(
    ("space", "mask", "check"),
    [
        (S.Discrete(6), np.arange(6).reshape(2, 3) == 4, lambda x: x == 4),
        (S.Discrete(6), torch.arange(6) == 4, lambda x: x == 4),
        (S.MultiDiscrete([2, 2]), np.eye(2)[::-1], lambda x: x.tolist() == [1, 0]),
        (S.Tuple([UNIT, S.Discrete(3), S.Discrete(2)]), (None, [0, 0, 1], None), lambda x: x[1] == 2),
        (S.Tuple([S.Tuple([UNIT, S.Discrete(3)])]), ((None, [0, 0, 1]),), lambda x: x[0][1] == 2),
        (S.Dict(b=S.Discrete(2), a=S.Discrete(3)), {"a": [0, 0, 1]}, lambda x: x["a"] == 2),
    ],
)
def test_training_and_predict_take_the_same_masks(space, mask, check):
    policy = trained(lambda: Fixed(mask, space))
    assert all(check(policy.predict([1.0], deterministic=False, action_masks=mask)[0]) for _ in range(20))


@pytest.mark.parametrize(
    ("space", "shown", "message"),
    [
        (S.Box(0, 255, (2,), np.uint8), np.array([0.5, 1]), "values that its space's uint8 cannot"),
        (S.Box(0, 255, (2,), np.uint8), np.array([300, 1]), "values that its space's uint8 cannot"),
        (S.Discrete(3), 3, "outside its space"),
        (S.Discrete(3), 1.5, "values that its space's int64 cannot"),
        (UNIT, [np.nan], "holds nan"),
        (UNIT, 0.5, None),
        (S.Discrete(3), 2.0, None),
        (S.Dict(a=S.Discrete(3), b=UNIT), {"a": [2], "b": 0.5}, None),
    ],
)
def test_training_and_predict_cast_alike(space, shown, message):
    space.seed(0)
    policy = trained(lambda: Cue(space, [space.sample()] * 2))
    if message is None:
        trained(lambda: Cue(space, [shown] * 2))
        assert np.shape(policy.predict(shown)[0]) == ()
        return
    with pytest.raises(rl.TrainingError, match=message):
        trained(lambda: Cue(space, [shown] * 2))
    with pytest.raises(ValueError, match=message):
        policy.predict(shown)


def test_predict_obeys_the_mask_in_the_observation_and_the_one_beside_it():
    policy, shown = (
        trained(lambda: Gates(where="observation")),
        {"x": [0], "action_mask": [1, 1, 0, 1, 1, 1, 1]},
    )
    beside = {"lane": [0, 1, 1], "gear": [0, 0, 1, 0]}
    actions = [policy.predict(shown, deterministic=False, action_masks=beside)[0] for _ in range(20)]
    assert actions == [{"lane": 2, "gear": 2}] * 20


@pytest.mark.parametrize("where", ["method", "observation"])
def test_a_policy_obeys_a_mask_that_it_never_met_unless_masks_were_turned_off(where, caplog):
    policy = trained(lambda: Gates(where="nowhere", lenient=True))
    assert rl.evaluate_policy(policy, lambda: Gates(where=where), 2)[0].total_reward == 3
    assert rl.record("data", lambda: Gates(where=where), [policy], 2)[0].rewards.sum() == 3
    lenient = functools.partial(Gates, where=where, lenient=True)
    assert rl.evaluate_policy(trained(lenient, action_masks=False), lenient, 2)[0].total_reward < 3
    assert "trained without action masks, so it does not obey" in caplog.text


def test_what_would_ignore_a_mask_is_refused():
    class Heedless(kit.StochasticPolicy):
        def decide(self, obs, state, first, deterministic):
            return torch.zeros(len(first), 2), state

    class Mine(rl.PPO):
        def build(self, spaces):
            super().build(spaces)
            self.policy = Heedless(spaces, [4], "relu")

    with pytest.raises(rl.TrainingError, match="the mask forbids"):
        train(Mine(), Gates, 16, **SMALL)
    with pytest.raises(rl.TrainingError, match="the mask forbids"):
        rl.record("data", lambda: Gates(lenient=True), [lambda _: {"lane": 1, "gear": 0}], 5)
    with pytest.raises(rl.TrainingError, match="gave none at first"):
        trained(Gates, env_kwargs={"where": "nowhere"}, tasks=[{"kwargs": {"where": "method"}}])
    masked = functools.partial(Fixed, [0, 1], S.Discrete(2))
    for make in (
        lambda: GymWrapper(gym.make("Taxi-v4")),
        lambda: SerialEnv(2, lambda: GymWrapper(masked())),
        lambda: GymWrapper(SyncVectorEnv([masked] * 2, autoreset_mode=AutoresetMode.SAME_STEP)),
    ):
        with pytest.raises(rl.ConfigError, match="TorchRL's wrapper drops its action mask"):
            trained(make)


def test_what_only_looks_like_a_mask_gets_a_notice(caplog):
    shown = {"x": [0], "legal_actions": [1, 1]}
    trained(lambda: Cue(S.Dict(x=UNIT, legal_actions=S.MultiBinary(2)), [shown] * 2))
    assert "observation['legal_actions'] is read as an ordinary input" in caplog.text


@pytest.mark.parametrize("categorical", [False, True])
@pytest.mark.parametrize("counts", [[2, 3], [3, 3]])
def test_torchrls_encodings_of_several_choices_reach_the_environment_as_they_were_chosen(counts, categorical):
    def make():
        env = Cue(action_space=S.MultiDiscrete(counts), score=lambda action, _: float(action @ [10, 1]))
        return GymWrapper(env, categorical_action_encoding=categorical)

    train(rl.PPO(epochs=1), make, 32, [watch := Watch()], **SMALL)
    assert torch.equal(watch.rollout.reward, watch.rollout.action @ torch.tensor([10.0, 1]))
    assert len(watch.rollout.reward.unique()) > 4


def test_a_run_of_format_1_that_never_saw_its_torchrl_mask_resumes():
    def run(steps, **how):
        return train(
            rl.PPO(epochs=1), lambda: GymWrapper(Fixed([0, 1], S.Discrete(2))), steps, **SMALL, **how
        )

    run(16, action_masks=False).save_checkpoint("run.ckpt")
    saved = torch.load("run.ckpt", weights_only=True)
    saved["policy"]["spaces"] = {
        key: saved["policy"]["spaces"][key] for key in ("observation", "action", "masked")
    }
    saved["config"]["data"]["action_masks"] = True
    torch.save(saved, "run.ckpt")
    assert run(32, ckpt_path="run.ckpt").lightning_module.clock.step == 32


@pytest.mark.parametrize("noted", [False, True])
def test_a_set_from_a_policy_that_took_its_mask_for_an_input_reads_back(noted, caplog):
    rl.record("data", env := READINGS["mask-as-input"], [rl.load_policy(STORED / "mask-as-input.ckpt")], 4)
    if not noted:  # As format 1 wrote it.
        metadata = json.loads((path := Path("data/data/metadata.json")).read_text())
        del metadata["lightning_rl_spaces"]
        path.write_text(json.dumps(metadata))
    for named in ({}, {"env": env}):
        caplog.clear()
        train_offline(
            clone := rl.BC(hidden=[2], batch_size=2), "data", 1, [rl.Evaluation(episodes=1)], **named
        )
        assert not clone.policy.spaces.masked and "recorded without obeying" in caplog.text
