import csv
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import lightning_rl as rl
from lightning_rl.config.files import presets, read_yaml
from lightning_rl.errors import ConfigError
from lightning_rl.features.tasks.consolidation import Consolidation, importances, reference_actions
from lightning_rl.features.tasks.scores import sequence_metrics
from lightning_rl.runs.folder import RunFolder
from lightning_rl.runs.journal import read_curve
from tests.support.continual import sequence
from tests.support.envs import Match
from tests.support.helpers import Watch, fit, same_weights, train, weights

RUN = RunFolder(".")


def built(model, env):
    train(model, env, 1, num_envs=1, rollout_steps=1)
    with torch.no_grad():
        for param in model.policy.parameters():
            param.add_(0.3 * torch.randn_like(param))
    return model


@pytest.mark.parametrize("kind", ["ewc", "dm"])
@pytest.mark.parametrize(
    ("algorithm", "env"), [(rl.PPO, "CartPole-v1"), (rl.PPO, "Pendulum-v1"), (rl.SAC, "Pendulum-v1")]
)
def test_importances_match_autograd_state_by_state(kind, algorithm, env, monkeypatch):
    monkeypatch.setattr("lightning_rl.features.tasks.consolidation.VALUES_AT_ONCE", 200)
    policy = built(algorithm(hidden=[6]), env).policy
    ((name, (shape, _)),) = policy.spaces.fields.items()
    obs, params = {name: torch.randn(11, *shape)}, list(policy.parameters())
    action, expected = reference_actions(policy, obs), []
    for state, taken in zip(obs[name], action, strict=True):
        output = policy.head(policy.encode({name: state[None]}))[0]
        if env == "CartPole-v1":
            assert taken == output.argmax()
            log_prob = output.log_softmax(0).max()
        else:
            log_std = policy.log_std if algorithm is rl.PPO else output[1]
            log_prob = torch.distributions.Normal(output[0], log_std.exp()).log_prob(taken).sum()
        grads = torch.autograd.grad(log_prob if kind == "ewc" else log_prob.exp(), params)
        flat = torch.cat([grad.flatten() for grad in grads])
        expected.append(flat.square() if kind == "ewc" else flat.abs())
    found = importances(kind, policy, obs, action)
    torch.testing.assert_close(found, torch.stack(expected).mean(0), rtol=1e-4, atol=1e-6)
    assert (found > 0).float().mean() > 0.5  # At a Gaussian's mean, nearly all would be 0.


@pytest.mark.parametrize(("kind", "expected"), [("ewc", 2 * (4 + 3 * 9)), ("dm", 2 * (2 + 3 * 3))])
def test_the_penalty_sums_over_tasks_and_spares_the_critic(kind, expected):
    model, penalty = built(rl.PPO(hidden=[]), Match), Consolidation(kind, 2.0, 3)
    penalty.build(model)
    penalty.anchors[:] = torch.nn.utils.parameters_to_vector(model.policy.parameters()).detach()
    penalty.anchors[:, -1] += torch.tensor([2, -3, 50])
    penalty.importance[:2] = torch.tensor([[1.0], [3.0]])
    assert penalty.penalty(list(model.parameters())).item() == pytest.approx(expected)
    assert penalty.penalty(list(model.critic.parameters())) is None


def test_forgetting_and_transfer():
    matrix = [[1, 2, 3], [10, 4, 0], [12, 20, 9], [5, 19, 30]]
    assert sequence_metrics(matrix) == {
        "average": 18,
        "forgetting": (7 + 1) / 2,
        "backward_transfer": (-5 - 1) / 2,
        "forward_transfer": (2 + 6) / 2,
    }
    assert sequence_metrics(matrix[:2]) == {"average": 10}


def test_a_task_ends_when_it_is_solved_or_its_steps_are_spent():
    pays = [(1, {}), (0, {"steps": 24}), (0.5, {"solved_at": 0.5})]
    model, order = sequence(pays, rl.SolvedAt(1, window=12), rl.TaskSequence())
    assert order == [0, 0, 1, 1, 1, 2, 2] and model.clock.solved_at_step == 56
    latest = model.clock.latest
    assert (latest["task/a/steps_to_solve"], latest["task/c/steps_to_solve"]) == (16, 16)
    assert "task/b/steps_to_solve" not in latest
    assert read_curve(RUN.metrics, "continual/average") == [(16, 1), (40, 0.5), (56, 0.5)]
    with (RUN.artifacts / "continual/scores.csv").open() as file:
        rows = list(csv.reader(file))
    assert rows == [["step", "a", "b", "c"], *([str(step), "1.0", "0.0", "0.5"] for step in (0, 16, 40, 56))]
    assert Image.open(RUN.artifacts / "continual/scores.png").width > 500


@pytest.mark.parametrize(
    ("gate", "solved"),
    [
        ({}, True),
        ({"retain": 1}, False),
        ({"retain": 1, "retain_by": "mean"}, True),
        ({"retain": 1, "retain_by": "mean", "retain_clip": 1.5}, False),
    ],
)
def test_the_retention_gate_looks_at_the_earlier_tasks(gate, solved):
    model, _ = sequence([(0, {}), (5, {})], rl.SolvedAt(5, window=2, **gate), rl.TaskSequence(), steps=48)
    assert (model.clock.solved_at_step is not None) == solved


def test_rounds_that_overshoot_a_budget_cost_no_task_its_turn(caplog):
    assert sequence([(0, {})] * 3, rl.TaskSequence(), steps=30)[1] == [0, 0, 1, 2]
    Path("metrics.jsonl").unlink()
    assert "never trained" not in caplog.text
    sequence([(0, {})] * 3, rl.TaskSequence(steps_per_task=24), steps=30)
    assert "The budget ended in task b" in caplog.text


def test_a_new_task_begins_at_once_and_updates_wait_for_its_data():
    watch, model = Watch(), rl.SAC(hidden=[4], batch_size=4)
    callbacks = [rl.Evaluation(every=0, episodes=1, max_steps=2), rl.TaskSequence(), watch]
    train(model, "Pendulum-v1", 12, callbacks, tasks=[{}, {"scale": {"g": 2}}], warmup_steps=3)
    assert watch.rollout.task.flatten().tolist() == [0] * 7 + [1] * 5 and watch.rollout.truncated[6]
    assert [batch.updates for batch in watch.rounds] == [0, 0, 0, 1, 1, 1] * 2


@pytest.mark.slow
def test_a_compiled_update_sees_the_penalty_of_a_task_that_ended_after_tracing():
    line = f"--model PPO --model.hidden [8] --model.epochs 2 {PENDULUM} --steps 96"
    line += " --eval.every 0 --eval.episodes 1 --continual.method ewc --continual.episodes 2"
    eager, plain = weights(fit(line, "eager")), weights(fit(f"{line} --continual.strength 0", "plain"))
    compiled, name = weights(fit(f"{line} --model.compile true", "compiled")), "policy.head.layers.0.weight"
    assert (compiled[name] - eager[name]).abs().max() < (plain[name] - eager[name]).abs().max() / 20


def test_the_retention_gate_ignores_tasks_still_to_come():
    _, order = sequence([(5, {}), (0, {})], rl.SolvedAt(5, window=2, retain=1), rl.TaskSequence(), steps=48)
    assert order[:2] == [0, 1]


@pytest.mark.parametrize("keep", [False, True])
def test_a_new_task_can_get_a_new_critic_and_an_empty_replay(keep):
    seen = {}

    def note(trainer):
        model = trainer.lightning_module
        targets = zip(model.critics.parameters(), model.target_critics.parameters(), strict=True)
        seen[len(seen)] = len(trainer.datamodule.replay), all(torch.equal(*pair) for pair in targets)

    callbacks = [
        rl.Evaluation(every=0, episodes=1, max_steps=2),
        rl.TaskSequence(reset_critic=not keep, keep_replay=keep),
    ]
    data = {"tasks": [{}, {"scale": {"g": 2}}], "rollout_steps": 4, "warmup_steps": 2}
    model = rl.SAC(hidden=[4], batch_size=4, frame_stack=2)
    train(model, "Pendulum-v1", 16, [*callbacks, Watch(dict.fromkeys([1, 2, 3], note))], **data)
    assert list(seen.values()) == (
        [(4, False), (8, False), (12, False)] if keep else [(4, False), (0, True), (4, False)]
    )


TASKS = "--data.tasks '[{name: a}, {name: b, scale: {g: 2}}, {name: c, kwargs: {g: 1}}]' --data.task_id true"
PENDULUM = f"--data.env Pendulum-v1 {TASKS} --data.time_limit 20 --data.num_envs 2 --data.rollout_steps 8"


@pytest.mark.heavy
@pytest.mark.parametrize(
    "options",
    [
        "--model PPO --model.epochs 2 --continual.method ewc --continual.reset_critic true",
        "--model SAC --model.batch_size 8 --data.warmup_steps 8 --ratio.updates_per_step 0.2 "
        "--continual.method dm",
    ],
)
def test_resume_in_the_middle_of_a_sequence_is_exact(options):
    line = f"{options} {PENDULUM} --model.hidden [8] --eval.every 32 --eval.episodes 1 --continual.episodes 2"
    line += " --continual.steps_per_task 48 --model.encoder_kwargs.task_slots true"
    whole = fit(f"{line} --steps 160", "whole")
    for steps in (64, 96, 160):
        parts = fit(f"{line} --steps {steps}", "parts")
    assert same_weights(whole, parts) and whole.read_summary()["metrics"]["loss/penalty"] > 0
    for name in ("continual/forgetting", "task/c/eval_return"):
        assert math.isclose(whole.read_summary()["metrics"][name], parts.read_summary()["metrics"][name])
    assert rl.load_policy(parts.path).predict({"observation": np.zeros(3), "task": 2})[0].shape == (1,)


@pytest.mark.parametrize("group", ["continual", "curriculum", "schedule"])
def test_the_presets_of_a_comparison_differ_only_in_its_mechanism(group):
    configs = [read_yaml(path) for name, path in presets().items() if name.startswith(f"{group}/")]
    mechanisms = [str(config.pop(group, None)) for config in configs]
    assert len(set(mechanisms)) == len(configs) > 1 and all(config == configs[0] for config in configs)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--model TD3 --continual.method ewc", "ewc cannot extend TD3: it needs a policy that gives"),
        ("--model.recurrent true --continual.method dm", "dm cannot extend PPO: it weighs single states"),
        (
            "--model TD3 --continual.method finetune --continual.reset_critic true",
            "works with PPO and SAC's family",
        ),
        ("--continual.method finetune --continual.keep_replay true", "needs replay"),
        ("--model DreamerV3 --continual.method finetune", "Pass --continual.keep_replay true"),
        ("--continual.method finetune --continual.strength 3", "needs --continual.method ewc or dm"),
        ("--continual.steps_per_task 5", "--continual.steps_per_task needs --continual.method"),
        ("--continual.method ewc --curriculum.teacher slope", "would both choose the task"),
        ("--continual.method ewc --data.tasks [{}]", "needs at least two --data.tasks"),
        ("--solved.retain 3", "--solved.retain needs"),
        ("--data.task_id false --model.encoder_kwargs.task_slots true", "needs --data.task_id true"),
    ],
)
def test_what_cannot_work_is_refused_by_name(options, message):
    with pytest.raises(ConfigError, match=message):
        fit(f"{PENDULUM} {options}")
    assert not Path("run").exists()
