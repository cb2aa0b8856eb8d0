"""An actor and a critic each read their own keys of the observation."""

import json
from functools import partial
from unittest import mock

import lightning
import numpy as np
import pytest
import torch
from torch import nn

import lightning_rl as rl
from lightning_rl import ConfigError, load_policy
from lightning_rl.core.groups import Groups
from tests.support.groups import ENV, Grouped, observations
from tests.support.helpers import command, fit, same_weights, traced_only, train, weights
from tests.support.ranks import assert_equal_weights, learned, on_two_ranks
from tests.support.resuming import stop_at
from tests.support.user_code import points

pytestmark = pytest.mark.heavy

CRITICS = ["PPO", "PolicyGradient", "SAC", "TD3", "AWAC", "IQL"]
GROUPS = {"actor_obs": ["seen"], "critic_obs": ["seen", "secret"]}
USUAL = ("policy", "critic")
RUN = f"--data.env {ENV} --data.num_envs 2 --data.rollout_steps 8 --eval.every 0 --log.every 32 --steps 96"
APART = "--model.hidden [4] --model.actor_obs [seen] --model.critic_obs [secret]"
REPLAY = "--model.batch_size 8 --data.warmup_steps 16 --data.buffer_size 99 --ratio.updates_per_step 0.1"
WITH_USUAL = f"{RUN} --model.hidden [4] --data.env_kwargs.keys [policy,critic]"


class Layer(nn.Linear):
    def __init__(self, shapes, width=3):
        super().__init__(sum(size for (size,) in shapes.values()), width)
        self.names = list(shapes)

    def forward(self, inputs):
        assert list(inputs) == self.names
        return super().forward(torch.cat(list(inputs.values()), -1)).tanh()


class Whole(Layer):
    def forward(self, inputs):
        return super().forward(inputs) + inputs["critic"].sum()


def trained(name, steps=48, env=Grouped, callbacks=(), trainer=None, **options):
    sizes = {} if name == "PolicyGradient" else {"batch_size": 8}
    model = getattr(rl, name)(**{"hidden": [4], "normalize_observations": True} | sizes | options)
    if name == "BC":
        rl.record("steps", ENV, episodes=4)
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        lightning.Trainer(**quiet).fit(model, rl.OfflineDataModule("steps", steps=5, seed=0))
        return model
    data = {"num_envs": 2, "rollout_steps": 8}
    if model.needs.replay:
        data, callbacks = data | {"warmup_steps": 16, "buffer_size": 99}, [*callbacks, rl.ReplayRatio(0.25)]
    train(model, env, steps, callbacks, trainer=trainer, **data)
    return model


def play(policy, *batches):
    state, actions = None, []
    for batch in batches:
        action, state = policy.predict(batch, state)
        actions.append(action)
    return np.stack(actions)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, GROUPS) for name in CRITICS),
        ("PPO", GROUPS | {"recurrent": True, "memory_size": 4, "frame_stack": 2}),
        ("SAC", GROUPS | {"frame_stack": 2}),
        ("BC", {"actor_obs": ["seen"]}),
        ("DQN", {"actor_obs": "seen", "env": partial(Grouped, actions="masked")}),
    ],
)
def test_actions_do_not_change_when_a_privileged_key_does(name, options):
    policy, full = trained(name, **options).policy, observations(actions="masked" if name == "DQN" else "box")
    actions = play(policy, full, full)
    assert np.array_equal(play(policy, full | {"secret": -full["secret"]}, full), actions)
    needed = {key: part for key, part in full.items() if key != "secret"}
    assert np.array_equal(play(policy, needed, needed), actions)
    assert not np.array_equal(play(policy, full | {"seen": -9 * full["seen"]}, full), actions)
    with pytest.raises(ValueError, match="needs seen"):
        policy.predict(needed := {key: part for key, part in full.items() if key != "seen"})


@pytest.mark.parametrize("name", CRITICS)
def test_each_has_its_own_encoder_widths_and_normaliser_and_trains_them(name):
    class Before(lightning.Callback):
        def on_train_start(self, trainer, model):
            self.weights = {key: part.clone() for key, part in model.named_parameters()}

    encoders = {"encoder": Layer, "critic_encoder": Layer, "critic_encoder_kwargs": {"width": 5}}
    groups = {"actor_obs": ["seen"], "critic_obs": ["secret"], "critic_hidden": [7]}
    model = trained(name, callbacks=[before := Before()], **groups, **encoders)
    assert (model.policy.encoder.weight.shape, model.critic_input.encoder.weight.shape) == ((3, 2), (5, 3))
    for key, part in model.named_parameters():  # Target networks too.
        assert not torch.equal(part, before.weights[key]), key
        assert 7 not in part.shape if key.startswith("policy.") else 4 not in part.shape or "actor" in key
    means = [part.preprocess.inputs[0].normalizer.mean.tolist() for part in model.perceptions()]
    assert means == [pytest.approx([0] * 2, abs=0.6), pytest.approx([100] * 3, abs=0.6)]


@pytest.mark.parametrize("name", CRITICS)
def test_only_a_critic_that_sees_the_secret_learns_its_worth(name):
    """With no discount, a value is the secret's first number, whose variance is 1."""
    errors = []
    for keys in (["secret"], ["seen"]):
        rates = {"value_lr" if name == "PolicyGradient" else "lr": 0.02}
        rewards = {"normalize_rewards": False} if name in ("PPO", "PolicyGradient") else {}
        model = trained(name, 400, actor_obs=["seen"], critic_obs=keys, gamma=0.0, **rates, **rewards)
        obs = {key: torch.from_numpy(part) for key, part in observations(200).items()}
        features = model.critic_input.encode(obs)
        value = model.critic(features)[:, 0] if rewards else model.critics(features, torch.zeros(200, 2))[0]
        errors.append((value - (obs["secret"][:, 0] - 100)).square().mean().item())
    assert errors[0] < 0.2 and errors[1] > 0.7


def test_a_data_set_gives_both_normalisers_its_statistics():
    rl.record("steps", ENV, episodes=9)
    line = f"--model IQL {APART} --model.normalize_observations true --data.dataset steps --steps 2"
    saved = weights(fit(line))
    assert saved["critic_input.preprocess.inputs.0.normalizer.mean"].mean() == pytest.approx(100, abs=0.5)
    assert saved["policy.preprocess.inputs.0.normalizer.count"] > 0


@pytest.mark.parametrize(
    "line",
    [
        "--model.recurrent true --model.memory_size 4 --model.frame_stack 2 --explore.bonus rnd",
        f"--model SAC {REPLAY} --model.frame_stack 2 --explore.bonus icm --explore.hidden [4]",
        f"--model TD3 {REPLAY} --model.encoder {__name__}.Layer --model.critic_encoder {__name__}.Layer",
        pytest.param("--model.frame_stack 2 --runners.count 1 --runners.max_lag 1", marks=pytest.mark.heavy),
    ],
)
def test_a_run_with_groups_resumes_exactly(line, quick_workers):
    whole = fit(line := f"{RUN} {APART} {line}", "whole")
    stop_at(48, line)
    with pytest.raises(ConfigError, match=r"cannot change --model\.critic_obs"):
        fit(f"{line} --model.critic_obs [seen]")
    assert same_weights(resumed := fit(line), whole) and points(resumed) == points(whole)


@pytest.mark.parametrize("name", CRITICS)
def test_a_traced_update_equals_the_eager_one(name, caplog):
    options = GROUPS | {"encoder": Layer, "critic_encoder": Layer}
    with traced_only():
        eager, traced = (trained(name, 32, compile=flag, **options).state_dict() for flag in (False, True))
    torch.testing.assert_close(traced, eager, atol=1e-4, rtol=1e-3)
    assert "Could not compile" not in caplog.text


def on_a_rank(trainer):
    return learned(trained("PPO", 96, trainer=trainer, critic_encoder=Layer, **GROUPS))


def test_ranks_agree_on_the_critics_encoder_and_normaliser():
    assert_equal_weights(*on_two_ranks(on_a_rank))


@pytest.mark.parametrize("suffix", ["pt2", pytest.param("onnx", marks=pytest.mark.heavy)])
def test_the_exported_file_takes_only_the_actors_keys(suffix, capsys):
    fit(f"{RUN} {APART} --model.frame_stack 2 --data.env_kwargs.actions masked")
    capsys.readouterr()
    command(f"export run --output policy.{suffix} --json")  # It compares the file with the policy.
    names = [port["name"] for port in json.loads(capsys.readouterr().out)["inputs"]]
    assert names == ["observation_seen", "action_mask", "state_frames_seen", "episode_start"]


def test_a_policy_plays_where_the_critics_keys_do_not_exist():
    policy = trained("PPO", frame_stack=2, **GROUPS).policy
    assert len(rl.evaluate_policy(policy, partial(Grouped, ["seen"]), 2)) == 2
    with pytest.raises(ConfigError, match=r"takes Dict\('seen'"):
        rl.evaluate_policy(policy, partial(Grouped, ["secret"]), 2)


def test_the_keys_policy_and_critic_are_the_default_groups(caplog):
    fit(f"{RUN} --data.env_kwargs.keys [policy,critic,other] --data.task_id true --data.tasks [{{}},{{}}]")
    assert "--model.actor_obs [policy,task] and --model.critic_obs [critic,task]" in caplog.text
    assert "It does not read other." in caplog.text
    assert load_policy("run").preprocess.names == ["policy", "task"]
    model = rl.PPO.load_from_checkpoint("run/checkpoints/last.ckpt")
    assert model.critic_input.preprocess.names == ["critic", "task"]


def test_an_option_prevails_over_its_default_group():
    model = trained("PPO", env=partial(Grouped, USUAL), critic_obs=USUAL)
    assert [part.preprocess.names for part in model.perceptions()] == [["policy"], ["critic", "policy"]]


def test_an_encoder_that_needs_the_whole_observation_still_gets_it(caplog):
    model = trained("PPO", env=partial(Grouped, USUAL), encoder=Whole)
    assert model.policy.encoder.names == ["critic", "policy"] and model.critic_input is None
    assert "reads every key" in caplog.text


@pytest.mark.parametrize("line", [WITH_USUAL, f"{WITH_USUAL} --model TD3 {REPLAY}"], ids=["PPO", "TD3"])
def test_a_run_stored_before_there_were_groups_goes_on_as_it_was(line, caplog):
    with mock.patch.object(Groups, "or_usual", lambda self, *args: self):
        whole = fit(line, "whole")
        stop_at(48, line)
    saved = torch.load(path := "run/checkpoints/last.ckpt", weights_only=True)
    del saved["groups"]
    for options in (saved["config"]["model"]["init_args"], saved["hyper_parameters"]):
        del options["actor_obs"], options["critic_obs"]
    torch.save(saved, path)
    kind = rl.TD3 if "TD3" in line else rl.PPO
    assert kind.load_from_checkpoint(path).critic_input is None
    data, model = rl.EnvDataModule(partial(Grouped, USUAL)), kind(hidden=[4])
    lightning.Trainer(logger=False).test(model, data, path, verbose=False)
    assert same_weights(model.policy, load_policy("run"))
    assert same_weights(fit(line), whole)
    assert load_policy("run").preprocess.names == ["critic", "policy"]
    assert "takes --model.actor_obs" not in caplog.text


def test_a_warm_start_takes_both_encoders_and_says_when_the_keys_differ(caplog):
    first = weights(fit(f"{RUN} {APART}", "first"))
    second = weights(fit(f"{RUN} {APART} --init_from first", "second"))
    count = "critic_input.preprocess.inputs.0.normalizer.count"
    assert second[count] == 2 * first[count] and "in place of" not in caplog.text
    with pytest.raises(ConfigError, match="--init_weights"):
        fit(f"{RUN} {APART} --init_from first --model.critic_obs [seen]", "third")
    fit(f"{RUN} {APART} --init_from first --init_weights 'policy.*' --model.critic_obs [seen]", "fourth")
    assert "first had --model.critic_obs ['secret']" in caplog.text


GOALS = f"--model SAC {REPLAY} --data.env tests.support.anything:Anything --goals.relabel future"
GOALS += " --data.env_kwargs '{actions: bounded, observations: nested}'"


def test_relabelled_goals_reach_both_normalisers():
    groups = "--model.actor_obs [observation,desired_goal] --model.critic_obs [achieved_goal,desired_goal]"
    saved = weights(fit(f"{RUN} {GOALS} {groups} --model.hidden [4] --model.normalize_observations true"))
    counts = [part.item() for name, part in saved.items() if name.endswith("normalizer.count")]
    assert counts == [2 * 96] * 3


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (
            "--model.actor_obs [sean]",
            "actor_obs names sean, but the observation's keys are secret, seen. Did",
        ),
        ("--model.critic_obs [seen,x]", "critic_obs names x, but the observation's keys are secret, seen"),
        ("--model.critic_obs []", "critic_obs must list at least one key"),
        ("--model.actor_obs [action_mask] --data.env_kwargs.actions masked", "actor_obs leaves nothing"),
        ("--model.actor_obs [seen] --data.env CartPole-v1", "actor_obs needs a Dict observation"),
        ("--model DreamerV3 --model.actor_obs [seen]", "DreamerV3 reads the whole observation"),
        ("--model DreamerV3 --model.critic_obs [seen]", "DreamerV3 has no option --model.critic_obs"),
        ("--model SAC --model.actor_obs [seen] --vae.latents 2", "vae.latents cannot .* --model.actor_obs"),
        (
            "--model SAC --model.critic_obs [seen] --vae.latents 2 --vae.keys [seen]",
            "vae.* --model.critic_obs",
        ),
        (f"{GOALS} --model.actor_obs [observation]", "goals cannot .* must each list desired_goal"),
    ],
)
def test_what_cannot_work_is_refused_by_name(line, message):
    with pytest.raises(ConfigError, match=message):
        fit(f"{RUN} {line}")


def test_a_meta_learner_refuses_groups():
    with pytest.raises(ConfigError, match="MetaAWAC reads the whole observation"):
        rl.MetaAWAC(actor_obs=["seen"])
