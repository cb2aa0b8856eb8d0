"""A user's own extensions and bonuses."""

from pathlib import Path

import numpy as np
import pytest
import torch

import lightning_rl as rl
from lightning_rl.config.layers import read_request
from lightning_rl.errors import ConfigError
from lightning_rl.runs.journal import read_curve
from tests.support.envs import Constant
from tests.support.habits import Decay, PayForOne, PayForOneWhenDrawn
from tests.support.helpers import Watch, command, fit, same_weights, train

HABITS = "tests.support.habits"
POLE = "--model PPO --data.env CartPole-v1 --model.hidden [4] --data.num_envs 1 --data.rollout_steps 8"
POLE += " --eval.every 0 --log.every 8"
DECAY = f"{POLE} --extensions {HABITS}:Decay"


def test_the_flag_takes_a_class_path_and_its_arguments_as_python_does():
    folder = fit(f"{DECAY} --extensions.strength 2 --extensions {HABITS}.Bare --steps 16")
    assert read_curve(folder.metrics, "decay/strength") == [(8, 2), (16, 2)]
    assert folder.read_config()["extensions"] == [
        {"class_path": f"{HABITS}:Decay", "init_args": {"strength": 2, "width": 1}},
        {"class_path": f"{HABITS}.Bare", "init_args": {}},
    ]
    assert same_weights(folder, fit(f"--config {folder.config}", "again"))
    callbacks = rl.default_callbacks([Decay(2)], mlflow=False, eval=False, checkpoint=False)
    train(model := rl.PPO(hidden=[4]), "CartPole-v1", 16, callbacks, num_envs=1, rollout_steps=8)
    assert same_weights(folder, model)
    assert not same_weights(folder, fit(f"{DECAY} --steps 16", "weaker"))


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--extensions.x 2", [("a.A", {"x": 2})]),
        ("--extensions a.A", [("a.A", {"x": 1})]),
        ("--extensions b.B --extensions.init_args.y 3", [("b.B", {"y": 3})]),
        ("--extensions+ b.B", [("a.A", {"x": 1}), ("b.B", {})]),
        ("--extensions [b.B,c.C] --extensions.y 3", [("b.B", {}), ("c.C", {"y": 3})]),
        ("--extensions null", []),
    ],
)
def test_flags_lie_over_a_files_extensions(flags, expected):
    Path("a.yaml").write_text("extensions:\n  - class_path: a.A\n    x: 1\n")
    listed = read_request(["--config", "a.yaml", *flags.split()]).config["extensions"]
    assert [(entry["class_path"], entry["init_args"]) for entry in listed] == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"{DECAY} --extensions.strenght 2", "Did you mean --extensions.strength"),
        (f"{DECAY} --extensions.strength much", "--extensions.strength must be a number"),
        (f"{POLE} --extensions.strength 2", "needs a class path"),
        (f"{POLE} --extensions {HABITS}:Talker", "not a subclass of lightning_rl.Extension"),
    ],
)
def test_a_mistake_is_named(flags, message):
    with pytest.raises(ConfigError, match=message):
        fit(flags)


def test_a_bonus_can_be_named_either_way():
    line = "--model DQN --data.env CartPole-v1 --steps 40 --data.warmup_steps 8 --eval.every 0"
    one = fit(f"{line} --extensions {HABITS}:PayForOne --extensions.scale 3", "a")
    other = fit(f"{line} --explore.bonus {HABITS}:PayForOne --explore.scale 3", "b")
    assert same_weights(one, other) and not same_weights(one, fit(line))


def test_its_options_have_help(capsys):
    command(f"--extensions.help {HABITS}:Decay")
    assert "--extensions.strength" in capsys.readouterr().out


def test_a_run_resumes_with_its_extensions_and_cannot_lose_or_reshape_one():
    fit(f"{DECAY} --steps 16")
    for flags in ("--extensions null", "--extensions.width 2"):
        with pytest.raises(ConfigError, match="cannot change --extensions"):
            fit(f"--steps 32 {flags}")
    assert same_weights(fit("--steps 32"), fit(f"{DECAY} --steps 32", "whole"))
    assert read_curve(fit("--steps 40 --extensions.strength 3").metrics, "decay/strength")[-1] == (40, 3)


def test_its_optimizer_follows_the_runs_schedule():
    curve = read_curve(fit(f"{DECAY} --steps 32 --model.lr_schedule linear").metrics, "decay/lr")
    assert [rate for _, rate in curve] == pytest.approx([0.01, 0.0075, 0.005, 0.0025])


def test_one_that_needs_no_fresh_steps_serves_a_data_set():
    rl.record("data", Constant, episodes=10)
    folder = fit(f"--model BC --data.dataset data --steps 10 --model.hidden [4] --extensions {HABITS}:Decay")
    assert folder.read_summary()["metrics"]["decay/strength"] == 0.1


@pytest.mark.parametrize("kind", [PayForOne, PayForOneWhenDrawn])
@pytest.mark.parametrize("n_step", [1, 3])
def test_a_bonus_teaches_dqn_its_true_values(kind, n_step):
    model = rl.DQN(hidden=[16], gamma=0.5, lr=3e-3, n_step=n_step, target_every=20, epsilon_end=0.1)
    model.extensions["bonus"] = kind(scale=2.0, reward_coef=0.0)
    train(
        model,
        Constant,
        500,
        [rl.ReplayRatio(1), watch := Watch()],
        num_envs=1,
        rollout_steps=10,
        warmup_steps=50,
    )
    features = model.policy.encode(dict.fromkeys(model.policy.spaces.fields, torch.ones(1, 1)))
    # Action 1 earns 2 a step for ever, and action 0 the same from the next step on.
    assert model.policy.head(features)[0].tolist() == pytest.approx([2, 4], abs=0.45)
    assert {episode.total_reward for episode in watch.episodes} == {4}


def test_a_stored_bonus_pays_the_usual_one_at_a_termination_and_resumes():
    def attempt(steps, folder, **options):
        (model := rl.DQN(hidden=[4], gamma=0.5, n_step=1, epsilon_end=1.0)).extensions["bonus"] = PayForOne()
        where, data = {"default_root_dir": folder}, {"env_kwargs": {"terminate": True}, "rollout_steps": 1}
        trainer = train(
            model, Constant, steps, [rl.Checkpoints()], trainer=where, num_envs=1, **data, **options
        )
        return trainer.datamodule.replay.gather(np.arange(steps))

    stored = attempt(40, "whole")
    paid = stored.action[:, 0].double()
    usual = paid.cumsum(0) / torch.arange(1, 41)
    assert stored.reward.tolist() == pytest.approx((1 + paid + (stored.discount == 0) * usual).tolist())
    attempt(18, "a")
    assert torch.equal(attempt(40, "a", ckpt_path="last").reward, stored.reward)


def test_a_resume_from_python_cannot_lose_an_extension_but_may_add_it_by_hand():
    folder, model = fit(f"{POLE} --extensions {HABITS}:PayForOne --steps 8"), rl.PPO(hidden=[4])
    options = {"ckpt_path": folder.last, "num_envs": 1, "rollout_steps": 8}
    with pytest.raises(ConfigError, match="cannot change --extensions"):
        train(rl.PPO(hidden=[4]), "CartPole-v1", 16, **options)
    model.extensions["PayForOne"] = PayForOne()
    train(model, "CartPole-v1", 16, **options)
    assert same_weights(model, fit("--steps 16"))


def test_a_bonus_for_replay_alone_is_refused_fresh_rollouts():
    with pytest.raises(ConfigError, match="has no `of_rollout`"):
        fit(f"{POLE} --extensions {HABITS}:PayForOneWhenDrawn")
