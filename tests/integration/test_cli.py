"""`fit`'s options: what they resolve to, and what a wrong one is told."""

import inspect
import itertools
import re
import shlex
import sys
from pathlib import Path
from types import SimpleNamespace

import lightning
import pytest
import torch
import yaml
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.callbacks import timer
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy

from lightning_rl import cli
from lightning_rl.cli.fit import HELP, parse
from lightning_rl.config.files import flatten
from lightning_rl.config.layers import read_request
from lightning_rl.core.trainer import REFUSED_OPTIONS
from lightning_rl.errors import ConfigError
from lightning_rl.runs.folder import RunFolder
from tests.integration import test_lightning
from tests.support.helpers import command, fit, same_weights
from tests.support.processes import Process
from tests.support.user_code import CARTPOLE, TINY_PPO

SHORT = f"{CARTPOLE} --steps 64"


def resolved(line):
    return flatten(parse(read_request(shlex.split(line))).resolved())


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fti", "Did you mean fit?"),
        ("ppo/cartpole", "pass --config ppo/cartpole"),
        ("--data.env CartPol-v1", "Did you mean CartPole-v1?"),
        ("--model PP0 --data.env CartPole-v1", "Did you mean PPO?"),
        (
            "--model tests.support.user_code.Watch --data.env CartPole-v1",
            "not a subclass of lightning_rl.Algorithm",
        ),
        ("--model SAC", "Name an environment with --data.env"),
        ("--model TD3 --data.env CartPole-v1", "TD3 cannot serve Discrete(2)"),
        ("--model.gama 0.9", "PPO has no option --model.gama. Did you mean --model.gamma?"),
        ("--model FlashSAC --model.hidden [8]", "--model.hidden. `--model.help FlashSAC` lists its options."),
        ("--model.updates_per_step 1", "Did you mean --ratio.updates_per_step?"),
        ("--model.lr.x 1", "PPO has no option --model.lr.x"),
        ("--lr 0.1", "Did you mean --model.lr?"),
        ("--run-dir x", "Did you mean --run_dir?"),
        ("--steps", "--steps needs a value"),
        ("--steps 1.5", "--steps must be a whole number, but is 1.5."),
        ("--steps 0", "--steps must be at least 1"),
        ("--model.lr fast", "--model.lr must be a number, but is fast."),
        ("--model.lr null", "--model.lr must be a number, but is null."),
        ("--model.gamma 1.5", "--model.gamma must be between 0 and 1"),
        ("--model.activation relo", "Did you mean relu?"),
        ("--model.hidden 64,64", "as in '[64, 64]'"),
        ("--model.hidden 64 64", "Unexpected argument 64"),
        ("--eval false", "such as --eval.every"),
        ("--eval.every ${step}", "Cannot resolve --eval.every: Interpolation key 'step' not found"),
        ("--eval.every ${eval.every}", "Cannot resolve --eval.every"),
        ("--eval.every 0 --solved.by evaluation", "needs evaluations"),
        ("--ratio.updates_per_step 1", "needs replay"),
        ("--init_weights policy.*", "needs --init_from"),
        ("--mlflow.tracking_uri ./mlruns", "sqlite:///"),
        ("--config dqn/cartpole --data.buffer_size 1e13", "GiB"),
        ("--trainer.max_epochs 3", "Set the budget with --steps"),
        ("--trainer.num_nodes 2", "started apart need a --run_dir"),
        ("--runners.max_lag 1", "--runners.max_lag needs --runners.count"),
        ("--runners.count 9", "too few for 9 runners"),
        ("--runners.count 1 --runners.ray_address auto", "needs --runners.engine ray"),
        ("--runners.count 1 --data.rollout_episodes 2", "--runners.count needs rollouts of one size"),
        ("--trainer.strategy ddp_spawn", "--trainer.strategy must be auto"),
        ("--trainer.precision 64", "must be 32 or bf16-mixed"),
        ("--trainer.plugins TorchCheckpointIO", "cannot replace how checkpoints are written"),
        ("--trainer.callbacks+=Nope", "--trainer.callbacks: Expected a dot import path string: Nope"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(line, message, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["run.py", *line.split(), "--mlflow.enabled=false"])
    monkeypatch.setattr(cli.notices, "handlers", [])
    monkeypatch.setattr(cli.notices, "propagate", True)
    with pytest.raises(SystemExit) as stop:
        cli.main()
    (error,) = capsys.readouterr().err.splitlines()
    assert stop.value.code == 2
    assert message in error
    assert not list(Path().glob("mlruns/*"))


def test_interpolation_sees_defaults_and_follows_flags():
    Path("a.yaml").write_text("log: {every: '${steps}'}\nmodel: {value_coef: '${model.lr}'}")
    config = resolved("-c ppo/cartpole -c a.yaml --steps 77 --model.lr 0.5 --mlflow.run_name s${seed}")
    assert (config["log.every"], config["model.value_coef"], config["mlflow.run_name"]) == (77, 0.5, "s0")


def test_free_form_values_reach_the_environment_as_written():
    line = """--data.env_kwargs '{a: "1e3", b: {0: 1e-7}, c: "no", d: é😀}' --data.env_kwargs.e 2"""
    parsed = parse(read_request(shlex.split(line)))
    parsed.build("run")
    expected = {"a": "1e3", "b": {0: 1e-7}, "c": "no", "d": "é😀", "e": 2}
    assert parsed.datamodule.source.env_kwargs == parsed.resolved()["data"]["env_kwargs"] == expected


def test_help_lists_the_options_that_exist(capsys):
    command("--model.help sac")
    own = capsys.readouterr().out
    assert all(text in own for text in ("--model.tau", "--model.frame_stack", "target critics"))
    command("--model.help PPO")
    own = capsys.readouterr().out
    command("--help-all")
    everything = capsys.readouterr().out
    assert "--trainer.max_time" in everything
    assert "--trainer.max_epochs" not in everything
    for flag in set(re.findall(r"--[\w.]+\w", HELP)) - {
        "--OPTION",
        "--help",
        "--data.env_kwargs.KEY",
        "--data.columns.KEY",
        "--extensions.help",
    }:
        assert flag in own + everything


def test_the_printed_and_the_saved_config_repeat_the_run(capsys):
    line = f"{SHORT} --seed 3 --model.lr 1e-5 --mlflow.enabled false"
    line += " --data.wrappers+=gymnasium.wrappers.TimeAwareObservation"
    command(f"{line} --print_config")
    printed = capsys.readouterr().out
    assert not list(Path().iterdir())
    first = fit(line)
    assert first.config.read_text() == printed
    again = fit(f"--config {first.config}", "again")
    assert again.config.read_text() == printed
    assert same_weights(first, again)
    assert not same_weights(first, fit(f"--config {first.config} --seed 4", "other"))


def test_a_users_algorithm_runs_by_class_path():
    line = f"{SHORT} --model tests.support.user_code.Greeter --model.greeting 3"
    assert fit(line).read_summary()["metrics"]["train/greeting"] == 3
    assert fit("--steps 96").read_summary()["env_steps"] == 96


def test_a_users_own_config_in_the_run_folder_is_kept():
    Path("config.yaml").write_text("# Mine.\nsteps: 32\n")
    fit(f"{CARTPOLE} --config config.yaml", ".")
    assert Path("config.original.yaml").read_text() == "# Mine.\nsteps: 32\n"


def test_each_run_gets_a_new_folder_and_ends_with_what_to_try_next(capsys):
    for _ in range(2):
        command(f"{TINY_PPO} --data.env tests.support.user_code:Scripted --steps 32 --mlflow.enabled false")
    folders = list(Path("mlruns").iterdir())
    ending = capsys.readouterr().out
    assert len(folders) == 2
    assert all(f"evaluate {folder} --trust_code" in ending for folder in folders)
    assert "Run finished at step 32" in ending


class OwnCPU(CPUAccelerator):
    pass


class OwnCluster(LightningEnvironment):
    pass


#: None is the default, so a test of their effects fails if one is ignored.
HARDWARE = {
    "accelerator": {"class_path": f"{__name__}.OwnCPU"},
    "plugins": {"class_path": f"{__name__}.OwnCluster"},
    "strategy": "ddp_find_unused_parameters_true",
    "devices": 3,
    "num_nodes": 2,
    "benchmark": True,
}
HABITS = {
    "precision": "bf16-mixed",
    "logger": {"class_path": "CSVLogger", "init_args": {"save_dir": "csv"}},
    "callbacks": [{"class_path": "tests.support.user_code.Report"}],
    "enable_progress_bar": False,
    "enable_model_summary": True,
    "enable_autolog_hparams": False,
    "profiler": "simple",
    "deterministic": True,
    "detect_anomaly": True,
}


def test_every_trainer_option_is_refused_or_has_a_test():
    elsewhere = {
        test_max_time_limits_each_process: ["max_time"],
        test_lightning.test_fast_dev_run_learns_and_evaluates_once_and_writes_nothing: ["fast_dev_run"],
        test_lightning.test_what_is_logged_reaches_loggers_and_the_folder_against_steps: [
            "log_every_n_steps"
        ],
        test_lightning.test_the_validation_interval_sets_the_evaluations: ["val_check_interval"],
        test_lightning.test_gradient_clip_val_is_max_grad_norm_or_clips_values: [
            "gradient_clip_val",
            "gradient_clip_algorithm",
        ],
        test_lightning.test_default_root_dir_and_enable_checkpointing_from_the_command_line: [
            "default_root_dir",
            "enable_checkpointing",
        ],
    }
    named = [name for test, names in elsewhere.items() for name in names if name in inspect.getsource(test)]
    options = inspect.signature(lightning.Trainer).parameters
    assert sorted(options) == sorted([*REFUSED_OPTIONS, *HARDWARE, *HABITS, *named])


@pytest.mark.parametrize("option", REFUSED_OPTIONS)
def test_a_refused_trainer_option_is_named_with_an_alternative_or_a_reason(option):
    with pytest.raises(ConfigError, match=rf"^--trainer\.{option} does not apply here\. \w+ .+\.$"):
        resolved(f"{SHORT} --trainer.{option} 1")


def test_the_trainer_gets_the_hardware_that_its_options_name(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    Path("a.yaml").write_text(yaml.safe_dump({"trainer": HARDWARE}))
    (parsed := parse(read_request(shlex.split(f"{SHORT} --config a.yaml")))).build("run")
    trainer, strategy = parsed.trainer, parsed.trainer.strategy
    assert isinstance(trainer.accelerator, OwnCPU) and isinstance(strategy.cluster_environment, OwnCluster)
    assert isinstance(strategy, DDPStrategy) and strategy._ddp_kwargs == {"find_unused_parameters": True}
    assert (trainer.num_devices, trainer.num_nodes, torch.backends.cudnn.benchmark) == (3, 2, True)


def test_trainer_options_take_effect():
    Path("a.yaml").write_text(yaml.safe_dump({"trainer": HABITS}))
    # In a process of its own, since some of these are global.
    code, output = Process(f"{SHORT} --config a.yaml --run_dir run --mlflow.enabled false").wait()
    assert code == 0, output
    assert all(text in output for text in ("Profiler Report", "Trainable params", "bf16-mixed True True"))
    assert "64/64 steps" not in output
    assert "eval/return" in next(Path("csv").rglob("metrics.csv")).read_text()
    assert not any(yaml.safe_load(path.read_text()) for path in Path("csv").rglob("hparams.yaml"))
    assert yaml.safe_load(RunFolder("run").config.read_text())["trainer"]["profiler"] == "simple"


def test_max_time_limits_each_process(monkeypatch):
    monkeypatch.setattr(timer, "time", SimpleNamespace(monotonic=itertools.count().__next__))
    reached = []
    for _ in range(2):
        with pytest.raises(SystemExit, match="1"):
            fit(f"{CARTPOLE} --trainer.max_time 00:00:00:04")
        reached.append(RunFolder("run").read_summary()["env_steps"])
    assert reached[1] >= 2 * reached[0] > 0
