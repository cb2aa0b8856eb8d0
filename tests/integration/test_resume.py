"""Resuming and warm starts, within one process."""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest
import torch

from lightning_rl import DQN, PPO, Checkpoints, RunRecord
from lightning_rl.data.replay.transitions import TRUNCATED
from lightning_rl.errors import CheckpointError, ConfigError
from lightning_rl.runs.checkpoint_io import read_checkpoint
from lightning_rl.runs.folder import RunFolder
from lightning_rl.runs.journal import read_curve
from tests.support.helpers import fit, no_warnings, same_weights, train, weights
from tests.support.resuming import fit_with, stop_at
from tests.support.user_code import CARTPOLE, QUICK, REPLAY, StopAt, Watch, points

RUN = RunFolder("run")
SHORT = f"{CARTPOLE} --steps 96"
SMALL_DQN = f"--model DQN {REPLAY} --data.env CartPole-v1"
pytestmark = no_warnings


def files():
    return {path: path.read_bytes() for path in RUN.path.rglob("*") if path.is_file()}


CASES = {
    "td3": (
        f"--model TD3 {REPLAY} --model.noise_correlation 0.5 --data.env Pendulum-v1 --steps 200",
        [10, 130],
    ),
    "policy gradient in whole episodes": (
        f"--model PG --model.hidden [8] {QUICK} --data.num_envs 2 --data.rollout_episodes 4 --steps 96 "
        "--data.env tests.support.user_code:Noisy",
        [32],
    ),
    "recurrent ppo": (f"{CARTPOLE} --model.recurrent true --model.memory_size 4 --steps 128", [32, 96]),
    "ppo with frames": (f"{SHORT} --model.frame_stack 3 --data.action_repeat 2", [32]),
    "dqn with frames": (f"{SMALL_DQN} --model.frame_stack 3 --steps 200", [130]),
    "torch's optimiser": (f"{SHORT} --model tests.support.user_code.Greeter", [32]),
}


@pytest.mark.parametrize(("line", "stops"), CASES.values(), ids=CASES)
def test_a_resumed_run_equals_an_uninterrupted_one(line, stops):
    line += " --eval.every 50 --log.every 45"
    for step in stops:
        stop_at(step, line)
    reference = fit(line, "reference")
    assert same_weights(fit(line), reference)
    assert points(RUN) == points(reference)


def test_target_copies_keep_their_interval_over_resumes_from_an_empty_buffer_on():
    def in_step(dqn):
        pairs = zip(dqn.target_head.parameters(), dqn.policy.head.parameters(), strict=True)
        return dqn.clock.updates, all(torch.equal(*pair) for pair in pairs)

    watch, data = Watch(in_step), {"num_envs": 1, "rollout_steps": 1, "warmup_steps": 4, "buffer_size": 50}
    for step in (0, 13, 30, 47, None):
        dqn = DQN(hidden=[8], batch_size=4, target_every=5, prioritized=True)
        trainer = train(
            dqn,
            "CartPole-v1",
            100,
            [watch, StopAt(step), Checkpoints()],
            ckpt_path=RUN.last if RUN.last.exists() else None,
            trainer={"default_root_dir": "run"},
            **data,
        )
        assert len(trainer.datamodule.replay) == min(100 if step is None else step, 50)
    assert list(watch.seen) == list(range(1, 101))
    assert sorted({updates for updates, same in watch.seen.values() if same}) == [0, 5, 10, 15, 20]


def test_an_environment_that_cannot_be_restored_is_named_and_its_episodes_are_cut(caplog):
    line = f"--model DQN {REPLAY} --steps 60 --data.env tests.support.user_code:Unrepeatable"
    line += " --data.env_kwargs.length 99"
    stop_at(30, line)
    caplog.clear()
    watch = Watch(
        lambda dqn: dqn.trainer.datamodule.replay.table[:40, TRUNCATED].nonzero().flatten().tolist()
    )
    assert fit_with(line, watch)["status"] == "finished"
    assert sum("2 of 2 environments could not be restored" in text for text in caplog.messages) == 1
    assert watch.seen[40] == [28, 29]


def test_more_steps_extend_a_finished_run_and_the_same_command_changes_nothing():
    fit(SHORT)
    before = files()
    fit(SHORT)
    assert files() == before
    assert fit("--steps 160").read_summary()["env_steps"] == 160
    assert same_weights(RUN, fit(f"{CARTPOLE} --steps 160", "reference"))
    fit("--mlflow.run_name renamed")
    assert RUN.read_config()["mlflow"]["run_name"] == "renamed"


def test_a_solved_run_goes_on_only_with_another_goal():
    assert fit(f"{SHORT} --solved.at 1 --solved.by evaluation").read_summary()["solved_at_step"] == 32
    with pytest.raises(ConfigError, match=r"--steps from 96 to 128 .* already solved"):
        fit("--steps 128")
    summary = fit("--solved.at null").read_summary()
    assert (summary["status"], summary["env_steps"], summary["solved_at_step"]) == ("finished", 96, None)


@pytest.mark.parametrize("model", ["PPO", "tests.support.user_code.Greeter"])
def test_a_changed_learning_rate_is_in_effect(model):
    stop_at(32, f"{SHORT} --model {model} --model.max_grad_norm null")
    before = weights(RUN)
    fit("--model.lr 1e-30")
    learned = [name for name in before if name.endswith("weight") and "." in name]
    assert learned
    assert all(torch.equal(before[name], weights(RUN)[name]) for name in learned)


def test_other_changed_options_are_in_effect(capsys):
    stop_at(40, f"{SMALL_DQN} --steps 100 --ratio.updates_per_step 0.5 --eval.every 1000")
    watch = Watch(lambda dqn: dataclasses.astuple(dqn.trainer.datamodule.replay.needs)[:3])
    summary = fit_with(
        "--ratio.updates_per_step 1 --data.rollout_steps 15 --eval.every 70 --model.batch_size 4 "
        "--model.gamma 0.5 --model.n_step 2 --model.epsilon_end 0.25",
        watch,
    )
    assert watch.seen == {70: (4, 0.5, 2), 100: (4, 0.5, 2)}
    assert summary["updates"] == 10 + 60
    assert summary["metrics"]["train/epsilon"] == 0.25
    assert [step for step, _ in read_curve(RUN.metrics, "eval/return")] == [0, 70, 100]
    assert "changing --model.gamma from 0.99 to 0.5" in capsys.readouterr().out


def test_a_change_that_cannot_apply_is_refused_by_name_and_touches_nothing():
    stop_at(64, SHORT)
    before = files()
    for change in (
        "--seed 1",
        "--model.hidden [9]",
        "--data.num_envs 3",
        "--data.env_kwargs.sutton_barto_reward true",
        "--steps 64",
        "--model DQN --data.env CartPole-v1",
    ):
        with pytest.raises(ConfigError, match=f"{change.split()[0]} from"):
            fit(change)
    assert files() == before


def test_a_moved_folder_resumes_from_its_name_alone():
    stop_at(32, SHORT)
    shutil.move("run", "moved")
    assert same_weights(fit("", "moved"), fit(SHORT, "reference"))
    assert not RUN.path.exists()


def test_a_run_begun_in_python_resumes_from_the_command_line():
    def begin(folder, *callbacks):
        model, trainer = PPO(hidden=[8], epochs=1), {"default_root_dir": folder}
        callbacks = [*callbacks, RunRecord(), Checkpoints()]
        train(model, "CartPole-v1", 64, callbacks, trainer=trainer, num_envs=2, rollout_steps=16)

    begin("run", StopAt(32))
    with pytest.raises(ConfigError, match="holds a run"):
        begin("run")
    begin("reference")
    assert same_weights(fit(QUICK), RunFolder("reference"))


def test_a_damaged_or_newer_checkpoint_is_refused_and_left_alone():
    stop_at(32, SHORT)
    whole, content = RUN.last.read_bytes(), torch.load(RUN.last, weights_only=True)
    assert content["format_version"] == json.loads(RUN.summary.read_text())["format_version"] == 2
    at = whole.index(max(content["state_dict"].values(), key=torch.numel).numpy().tobytes())
    torch.save(content | {"format_version": 3}, "newer.ckpt")
    for data, message in (
        (whole[: len(whole) // 2], "is damaged"),
        (whole[:at] + b"flip" + whole[at + 4 :], "checksum"),
        (Path("newer.ckpt").read_bytes(), "has format 3"),
        (RUN.best.read_bytes(), "holds only weights"),
    ):
        RUN.last.write_bytes(data)
        before = files()
        with pytest.raises(CheckpointError, match=message):
            fit(SHORT)
        assert files() == before
    RUN.summary.write_text('{"format_version": 3}')
    with pytest.raises(CheckpointError, match="has format 3"):
        RUN.read_summary()


def test_a_run_that_died_before_its_first_checkpoint_leaves_no_trace_in_the_next():
    with pytest.raises(SystemExit):
        fit(f"{SHORT} --seed 1 --trainer.callbacks+=tests.support.user_code.Interrupt")
    assert points(RUN)
    assert points(fit(SHORT)) == points(fit(SHORT, "reference"))


def test_a_warm_start_takes_the_weights_that_match():
    source, still = weights(fit(SHORT, "source")), f"{CARTPOLE} --steps 32 --seed 1 --model.lr 1e-30"

    def taken(folder):
        mine = weights(folder)
        layers = [name for name in mine if name.endswith("weight") and "." in name]
        return {name.partition(".")[0] for name in layers if torch.equal(mine[name], source[name])}

    assert taken(fit(f"{still} --init_from source", "all")) == {"policy", "critic"}
    assert taken(fit(f"{still} --init_from source --init_weights 'critic.*'")) == {"critic"}
    assert read_checkpoint(RUN.last)["env_steps"] == 32
    for change, message in (
        ("--model.hidden [9]", "Choose the weights that fit with --init_weights"),
        ("--init_weights actor.*", "matches nothing"),
    ):
        with pytest.raises(ConfigError, match=message):
            fit(f"{still} --init_from source {change}", "refused")
    shutil.rmtree("source")
    assert fit("--steps 64").read_summary()["env_steps"] == 64
