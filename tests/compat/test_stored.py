"""The second promise: what a release wrote still opens. Never rewrite these files; migrate on reading."""

import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

from lightning_rl import load_policy
from lightning_rl.cli import fit as fit_command
from lightning_rl.config.layers import read_request
from lightning_rl.config.registry import ALGORITHMS, CALLBACKS
from lightning_rl.runs import store
from lightning_rl.runs.checkpoint_io import read_checkpoint
from lightning_rl.runs.folder import RunFolder
from lightning_rl.version import FORMAT_VERSION
from tests.support.helpers import command, fit
from tests.support.user_code import points
from tools.store_runs import SEARCH, STORED, SWEEP, answers, reported, written

RUNS = sorted(STORED.glob("format_*/runs/*"))
CASES = [
    pytest.param(
        run, id=f"{run.parents[1].name}/{run.name}", marks=[pytest.mark.slow] * ("ranks" in run.name)
    )
    for run in RUNS
]
#: Lightning's own counters, options that are added with time, the clock on the wall, and the format's number.
MOVING = {"loops", "epoch", "global_step", "pytorch-lightning_version", "config", "seconds", "format_version"}
MOVING |= {"uid"}  # A folder that has never had MLflow draws a new one.


def copied(run):
    shutil.copytree(run.parents[1] / "data", "data")
    return RunFolder(shutil.copytree(run, Path("runs", run.name)))


def differences(old, new, where=""):
    """Where `new` lacks something of `old`, or holds another value."""
    if isinstance(old, dict):
        kept = [key for key in old if key not in MOVING]
        lost = [f"{where}/{key}" for key in kept if key not in new]
        return lost or [x for key in kept for x in differences(old[key], new[key], f"{where}/{key}")]
    if isinstance(old, list | tuple) and len(old) == len(new):
        return [x for pair in zip(old, new, strict=True) for x in differences(*pair, where)]
    if isinstance(old, torch.Tensor):  # Not exactly, since a simulator is replayed on another processor.
        return [] if old.shape == new.shape and old.allclose(new, atol=1e-6, equal_nan=True) else [where]
    return [] if old == new else [where]


def test_the_present_format_has_a_run_of_every_algorithm_and_section():
    configs = [
        RunFolder(run).read_config() for run in RUNS if run.parents[1].name == f"format_{FORMAT_VERSION}"
    ]
    assert {config["model"]["class_path"] for config in configs} >= set(ALGORITHMS)
    unused = {key for key, part in CALLBACKS.items() if not any(part.is_on(c.get(key, {})) for c in configs)}
    assert unused == {"locomotion"}  # The algorithm of that name holds the same extension.


@pytest.mark.parametrize("run", RUNS, ids=lambda run: f"{run.parents[1].name}/{run.name}")
def test_a_stored_policy_acts_as_it_did(run):
    expected = json.loads((run / "expected.json").read_text())
    np.testing.assert_allclose(answers(run, expected["observation"]), expected["answer"], atol=1e-5)
    if (run / "checkpoints" / "best.ckpt").exists():
        assert load_policy(run, "best").state_dict().keys() == load_policy(run).state_dict().keys()


@pytest.mark.heavy
@pytest.mark.usefixtures("quick_workers")
@pytest.mark.parametrize("run", CASES)
def test_a_stored_run_opens_whole_and_resumes_and_its_config_writes_the_same_names(run):
    folder, stored = copied(run), RunFolder(run)
    line = f"--mlflow.enabled false --run_dir {folder.path}"

    def save_again(trainer, model):
        trainer.save_checkpoint("again.ckpt", weights_only=False)

    solved, before = stored.read_summary()["status"] == "solved", set(points(stored))
    # A solved run has nothing to start, and all ranks would have to save.
    again = [] if solved or "ranks" in run.name else [LambdaCallback(on_train_start=save_again)]
    summary = fit_command.fit(read_request(shlex.split(line)), again)
    if again:
        saved = read_checkpoint(stored.last)
        if stored.segments.exists():
            saved["EnvDataModule"]["ranks"][0]["replay"] = torch.load(run / "replay.pt", weights_only=True)
        assert differences(saved, read_checkpoint(Path("again.ckpt"))) == []
    if solved:
        assert summary["status"] == "solved" and set(points(folder)) == before
    else:
        assert (summary["status"], summary["step"]) == ("finished", stored.read_config()["steps"])
        assert set(points(folder)) > before

    names = json.loads((run / "expected.json").read_text())["names"]
    assert set(names) - written(fit(f"--config {stored.config}", "anew").path) == set()


def test_a_run_from_before_an_option_existed_resumes_with_its_default(capsys):
    folder = copied(STORED / "format_1" / "runs" / "ppo")
    saved = torch.load(folder.last, weights_only=True)
    del saved["config"]["data"]["action_repeat"], saved["config"]["model"]["init_args"]["activation"]
    torch.save(saved, folder.last)
    with pytest.raises(ValueError, match=r"cannot change --data\.action_repeat from 1 to 2"):
        fit("--data.action_repeat 2", folder.path)
    assert fit("", folder.path).read_summary()["status"] == "finished"
    assert "changing" not in capsys.readouterr().out


@pytest.mark.heavy
@pytest.mark.parametrize("stored", sorted(STORED.glob("format_*")), ids=lambda path: path.name)
def test_the_other_commands_read_stored_folders(stored, tracking_uri, capsys):
    folder = copied(stored / "runs" / "ppo")
    command(f"sync {folder.path}")
    (run,) = (client := store.open_client(tracking_uri)).search_runs(
        [client.get_experiment_by_name("lightning_rl").experiment_id]
    )
    assert run.data.metrics["eval/return"] == folder.read_summary()["metrics"]["eval/return"]
    command(f"evaluate {run.info.run_id} --episodes 1")
    assert "Mean return 6.00" in capsys.readouterr().out

    summary = (Path(shutil.copytree(stored / "sweep", "sweep")) / "seed_0" / "summary.json").read_bytes()
    command(f"{SWEEP} --seeds 2")
    command("compare sweep --output report --mlflow.enabled false")
    assert Path("sweep/seed_0/summary.json").read_bytes() == summary
    assert len(Path("report/runs.csv").read_text(encoding="utf-8-sig").splitlines()) == 3

    shutil.copytree(stored / "search", "search")
    shutil.copy(stored / "space.yaml", ".")
    command(f"{SEARCH} --trials 2 --confirm_seeds 0")
    first, second = (
        path.read_text(encoding="utf-8-sig").splitlines()
        for path in (stored / "search/trials.csv", Path("search/trials.csv"))
    )
    assert len(second) == 3 and first[1] in second


@pytest.mark.slow
@pytest.mark.usefixtures("tracking_uri")
def test_the_other_commands_still_report_under_the_same_names():
    promised = {
        name for path in STORED.glob("format_*/reported.json") for name in json.loads(path.read_text())
    }
    assert len(promised) > 50 and promised - reported() == set()
