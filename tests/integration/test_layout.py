"""The shape that docs/reference/architecture.md describes, tried on running code."""

import os
import re
import shutil
import subprocess
import sys
import traceback
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

import lightning_rl as rl
from lightning_rl.config.registry import FOLDERS
from lightning_rl.core.run import run_of
from lightning_rl.runs.folder import RunFolder
from tests.support.envs import Counter
from tests.support.helpers import ROOT, train

PACKAGE = ROOT / "lightning_rl"


def test_every_feature_is_in_the_registry():
    present = {f"features.{path.parent.name}" for path in PACKAGE.glob("features/*/__init__.py")}
    assert present and present < set(FOLDERS)


@pytest.mark.heavy
@pytest.mark.parametrize("folder", FOLDERS)
def test_ppo_trains_without_a_folder_and_its_line(folder):
    copy = shutil.copytree(PACKAGE, Path("copy/lightning_rl"), ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copytree(ROOT / "conf", copy / "conf")
    shutil.rmtree(copy / folder.replace(".", "/"))
    listing = (registry := copy / "config/registry.py").read_text(encoding="utf-8")
    registry.write_text(listing.replace(f'    "{folder}",\n', ""), encoding="utf-8")
    program = "import lightning_rl.cli as cli, lightning_rl.kit; print(cli.__file__); cli.main()"
    line = "--config ppo/cartpole --steps 512 --eval.episodes 1 --mlflow.enabled false --run_dir run"
    environment = os.environ | {"PYTHONPATH": str(copy.parent.resolve())}
    done = subprocess.run(
        [sys.executable, "-c", program, *line.split()], env=environment, capture_output=True, text=True
    )
    assert done.stdout.startswith(str(copy.resolve())), done.stderr
    summary = RunFolder("run").read_summary()
    assert (summary.get("status"), done.returncode) == ("finished", 0) and summary["updates"], done.stderr


def test_an_observation_reaches_the_gradient_through_the_files_that_the_docs_walk(monkeypatch):
    passed = set()

    def note():
        files = (Path(frame.filename) for frame in traceback.extract_stack())
        passed.update(path.relative_to(PACKAGE).as_posix() for path in files if path.is_relative_to(PACKAGE))

    def noting(function):
        return lambda *args, **kwargs: note() or function(*args, **kwargs)

    class Noting(Counter):
        step = noting(Counter.step)

    (model := rl.PPO(epochs=1)).build(rl.EnvDataModule(Counter).probe_spaces())
    model.policy.encoder.register_forward_pre_hook(lambda *_: note() if torch.is_grad_enabled() else None)
    monkeypatch.setattr(torch.autograd, "grad", noting(torch.autograd.grad))
    train(model, Noting, 16, num_envs=2, rollout_steps=8)
    walk = (
        (ROOT / "docs/reference/architecture.md").read_text(encoding="utf-8").split("## From `env.step`")[1]
    )
    named = set(re.findall(r"\]\(\.\./\.\./lightning_rl/([\w/]+\.py)\)", walk.split("\n## ")[0]))
    assert passed == named and len(named) <= 8


@pytest.mark.parametrize("order", [1, -1])
def test_callbacks_meet_in_any_order(order):
    results = []
    subscribe = LambdaCallback(
        setup=lambda trainer, *_, stage: run_of(trainer).evaluated.subscribe(results.append)
    )
    callbacks = [subscribe, rl.Evaluation(every=16, episodes=1), rl.SolvedAt(0, by="evaluation")][::order]
    train(model := rl.PPO(epochs=1), Counter, 160, callbacks, num_envs=2, rollout_steps=8)
    assert [result.step for result in results] == [0, 16] and model.clock.solved_at_step == 16
