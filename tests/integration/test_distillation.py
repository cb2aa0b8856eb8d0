"""A student learns a teacher's actions on its own states."""

import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import lightning_rl as rl
from lightning_rl import ConfigError, load_policy
from lightning_rl.algorithms.distillation import Teacher
from tests.support.groups import ENV, Grouped, observations
from tests.support.helpers import Watch, command, fit, same_weights, traced_only, train
from tests.support.ranks import assert_equal_weights, learned, on_two_ranks
from tests.support.resuming import stop_at
from tests.support.user_code import points

pytestmark = pytest.mark.heavy

RUN = f"--data.env {ENV} --data.num_envs 2 --data.rollout_steps 8 --eval.every 0 --log.every 32"
MEMORY = "--model.recurrent true --model.memory_size 4"
STUDENT = f"--model Distillation --model.teacher teacher {RUN} --model.actor_obs [seen] --steps 96"
STUDENT += " --model.hidden [4] --model.batch_size 8 --model.epochs 1"
REPLAY = "--data.warmup_steps 16 --data.buffer_size 99 --model.batch_size 2"
DREAMER = f"--model DreamerV3 {REPLAY} --model.length 2 --model.horizon 1 --model.deter 8 --model.hidden 8"
DREAMER += " --model.latents 2 --model.classes 2 --model.bins 3 --report.every 0"


def teach(line="--model.actor_obs [secret]", folder="teacher"):
    """A run whose policy has large random weights, so that its actions depend on all that it has seen."""
    path = fit(f"{RUN} --steps 32 --model.hidden {8 if 'Dreamer' in line else [8]} {line}", folder).last
    saved, generator = torch.load(path, weights_only=True), torch.Generator().manual_seed(0)
    for name, part in saved["state_dict"].items():
        if name.startswith("policy.") and name.endswith(("weight", "weight_ih", "weight_hh")):
            part.copy_(0.5 * torch.randn(part.shape, generator=generator))
    torch.save(saved, path)
    return load_policy(folder, trust_code=True)


def student(env=Grouped, steps=64, callbacks=(), trainer=None, **options):
    model = rl.Distillation("teacher", **options)
    train(model, env, steps, callbacks, trainer=trainer, num_envs=4, rollout_steps=8)
    return model


@pytest.mark.parametrize("actions", ["box", "discrete", "masked"])
def test_a_student_with_the_teachers_keys_learns_its_actions(actions):
    teacher = teach(f"--model.actor_obs [secret] --data.env_kwargs.actions {actions}")
    batch, errors = observations(200, actions=actions), []
    for key in ("secret", "seen"):
        policy = student(partial(Grouped, actions=actions), 1280, actor_obs=[key], lr=3e-3).policy
        got, wanted = policy.predict(batch)[0], teacher.predict(batch)[0]
        errors.append(np.mean((got - wanted) ** 2 if actions == "box" else got != wanted))
    assert errors[0] < errors[1] / 4


@pytest.mark.parametrize(
    "line",
    [
        f"{MEMORY} --model.frame_stack 2 --model.actor_obs [secret]",
        f"--model SAC {REPLAY} --model.noise_correlation 0.5",
        DREAMER,
    ],
    ids=["recurrent", "SAC", "DreamerV3"],
)
def test_the_labels_are_the_teachers_actions_along_the_students_episodes(line, monkeypatch):
    teacher, labels, watch = teach(line), [], Watch()
    label = Teacher.label
    monkeypatch.setattr(
        Teacher,
        "label",
        lambda *args: labels.append(label(*args)) or labels[-1],
    )
    student(callbacks=[watch], actor_obs=["seen"], frame_stack=3)
    rollout, state = watch.rollout, None
    for t, got in enumerate(torch.cat(labels)):
        obs = {key: part[t].numpy() for key, part in rollout.obs.items()}
        wanted, state = teacher.predict(obs, state, rollout.first[t].numpy())
        np.testing.assert_allclose(got.clamp(-1, 1), wanted, atol=1e-5)
        assert not torch.allclose(got, rollout.action[t], atol=0.01)
        if line == DREAMER:  # Its world model must be told what was really done.
            state = state[0], rollout.action[t].numpy()


def test_only_a_student_with_a_memory_learns_what_depends_on_the_past():
    teach("--model.actor_obs [seen] --model.frame_stack 2")
    losses = []
    for memory in ("--model.recurrent true --model.memory_size 16", ""):
        sizes = "--model.hidden [32] --model.lr 0.01 --model.batch_size 32 --model.epochs 4 --data.num_envs 8"
        folder = fit(f"{STUDENT} {sizes} --steps 2560 --log.every 512 {memory}", f"student{len(losses)}")
        losses.append(folder.read_summary()["metrics"]["loss/actor"])
    assert losses[0] < losses[1] / 3


@pytest.mark.parametrize("fate", ["gone", "changed"])
def test_it_resumes_exactly_whatever_became_of_the_teacher(fate):
    teach(f"{MEMORY} --model.frame_stack 2")
    whole = fit(line := f"{STUDENT} {MEMORY}", "whole")
    stop_at(32, line)
    shutil.rmtree("teacher")
    if fate == "changed":
        teach()
    stop_at(64, line)
    assert same_weights(resumed := fit(line), whole) and points(resumed) == points(whole)
    with pytest.raises(ConfigError, match=r"cannot change --model\.teacher"):
        fit(f"{line} --model.teacher whole")


def test_a_student_is_evaluated_and_exported_without_the_teacher_or_its_keys(capsys):
    teach()
    policy = load_policy(fit(f"{STUDENT} {MEMORY}").path)
    shutil.rmtree("teacher")
    batch = observations()
    actions = policy.predict({"seen": batch["seen"]})[0]
    assert np.array_equal(policy.predict(batch | {"secret": -batch["secret"]})[0], actions)
    assert same_weights(rl.Distillation.load_from_checkpoint("run/checkpoints/last.ckpt").policy, policy)
    command("evaluate run --trust_code --episodes 2 --data.env_kwargs.keys [seen] --mlflow.enabled false")
    assert "Mean return" in capsys.readouterr().out
    command("export run --output student.pt2 --json")
    names = [port["name"] for port in json.loads(capsys.readouterr().out)["inputs"]]
    assert names == ["observation_seen", "state_memory", "episode_start"]


def test_a_teacher_need_not_have_known_the_students_keys():
    teach("--data.env_kwargs.keys [seen]")
    assert student(actor_obs=["secret"]).teacher.policy.preprocess.names == ["seen"]


def test_a_warm_start_takes_the_student_and_not_its_teacher():
    teach()
    fit(STUDENT, "first")
    other = teach("--model.actor_obs [seen]", "other")
    model = rl.Distillation("other", hidden=[4], actor_obs=["seen"])
    train(model, Grouped, 16, [rl.WarmStart("first")], num_envs=2, rollout_steps=8)
    assert same_weights(model.teacher.policy, other)
    assert model.policy.preprocess.inputs[0].normalizer.count == 96 + 16


def test_a_traced_update_equals_the_eager_one(caplog):
    teach()
    with traced_only():
        eager, traced = (student(compile=flag, recurrent=True).state_dict() for flag in (False, True))
    torch.testing.assert_close(traced, eager, atol=1e-4, rtol=1e-3)
    assert "Could not compile" not in caplog.text


def on_a_rank(trainer):
    results = []
    for steps, path in ((192, None), (64, None), (192, "half.ckpt")):
        model = rl.Distillation("teacher", hidden=[4])
        done = train(model, Grouped, steps, ckpt_path=path, trainer=trainer, num_envs=2, rollout_steps=8)
        done.save_checkpoint("half.ckpt", weights_only=False)
        results.append(learned(model))
    return results


def test_ranks_agree_and_each_resumes_with_its_own_teachers_memory():
    teach(MEMORY)
    (whole, _, resumed), (other, *_) = on_two_ranks(on_a_rank)
    assert_equal_weights(whole, other)
    assert_equal_weights(whole, resumed)


def test_the_teachers_own_code_needs_trust():
    teach("--model.encoder tests.integration.test_groups.Layer")
    with pytest.raises(ConfigError, match=r"--model\.trust_code true"):
        fit(STUDENT)
    assert fit(f"{STUDENT} --model.trust_code true").read_summary()["status"] == "finished"


@pytest.mark.parametrize(
    ("teacher", "line", "message"),
    [
        (None, "--model.teacher null", "pass --model.teacher RUN"),
        (None, "", "--model.teacher teacher cannot teach. teacher is not a run folder"),
        ("--data.env_kwargs.actions discrete", "", "It acts in Discrete.3., but the environment in Box"),
        ("--data.env_kwargs.keys [seen,other]", "", "cannot teach. The policy takes Dict.'other'"),
        ("--model RandomAgent", "", "It acts at random"),
        ("", "--explore.bonus rnd", "rnd cannot extend Distillation"),
        (None, "--model.critic_obs [seen]", "Distillation has no option --model.critic_obs"),
    ],
)
def test_what_cannot_work_is_refused_by_name(teacher, line, message):
    if teacher is not None:
        fit(f"{RUN} --steps 16 {teacher}", "teacher")
    with pytest.raises(ConfigError, match=message):
        fit(f"{STUDENT} {line}")
    assert not Path("run/checkpoints/last.ckpt").exists()
