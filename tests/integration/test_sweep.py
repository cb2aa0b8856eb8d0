import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from filelock import FileLock

from lightning_rl.cli import sweep as sweep_command
from lightning_rl.cli.common import launching
from lightning_rl.config.layers import read_request
from lightning_rl.errors import ConfigError, TrainingError
from lightning_rl.runs import store
from lightning_rl.runs.folder import RunFolder
from lightning_rl.studies import configs
from lightning_rl.studies.folder import StudyFolder
from lightning_rl.studies.launcher import Launcher
from lightning_rl.studies.pool import Pool
from lightning_rl.studies.tracking import StudyRun
from tests.support.helpers import ROOT, command, fit, same_weights
from tests.support.sweeps import (
    OFFLINE,
    TINY,
    Dial,
    as_if_older,
    has_ended,
    interrupt,
    rows,
    started,
    wait_for,
)


@pytest.mark.heavy
def test_failures_do_not_stop_the_rest_and_a_rerun_does_only_what_is_missing(capsys):
    line = f"sweep {OFFLINE} --seeds 1 --jobs 2 --grid data.env_kwargs.pay=1,2,3"
    faults = [Path("raise 1"), Path("crash 2")]
    for fault in faults:
        fault.touch()
    with pytest.raises(TrainingError, match="2 of 3 runs failed"):
        command(line)
    output = capsys.readouterr().out
    assert "the dial broke" in output and "signal 9" in output
    (table,) = Path("mlruns/sweeps").glob("*/runs.csv")
    assert [row["status"] for row in rows(table)] == ["failed", "unfinished", "finished"]

    for fault in faults:
        fault.unlink()
    command(line)
    assert started(capsys) == [f"data.env_kwargs.pay={pay} seed=0: resuming" for pay in (1, 2)]
    assert [row["eval/return"] for row in rows(table)] == ["1.0", "2.0", "3.0"]


@pytest.mark.heavy
def test_ctrl_c_leaves_a_sweep_that_resumes_to_the_run_that_fit_makes(capsys):
    line = f"sweep {OFFLINE} --seeds 1 --first_seed 4 --sweep_dir s"
    interrupt(line)
    child = RunFolder("s/seed_4")
    assert child.read_summary()["status"] == "interrupted"
    assert 0 < child.read_summary()["env_steps"] < 40

    as_if_older("s", "model.gamma", "model.activation", "data.wrappers", "solved.at")
    with pytest.raises(ConfigError, match="other options") as refusal:
        command(f"{line} --model.epochs 2 --model.gamma 0.5 --data.env_kwargs.pay 2")
    for change in ("epochs was 1 and is now 2", "gamma was 0.99 and is now 0.5", "pay was null and is now 2"):
        assert change in str(refusal.value)
    capsys.readouterr()
    command(f"{line} --seeds 2 --checkpoint.every 1000")
    assert started(capsys) == ["seed=4: resuming", "seed=5: starting"]
    assert same_weights(child, fit(f"{TINY} --seed 4"))
    assert not same_weights(child, RunFolder("s/seed_5"))


@pytest.mark.heavy
def test_mlflow_has_one_parent_with_its_children(tracking_uri):
    line = f"sweep {TINY} --seeds 1 --sweep_dir s --mlflow.experiment e --mlflow.tags.team a"
    command(line)
    command(line)
    client = store.open_client(tracking_uri)
    runs = {run.info.run_name: run for run in client.search_runs([store.experiment_id(client, "e")])}
    assert len(client.search_runs([store.experiment_id(client, "e")])) == 2
    parent, child = runs["s"], runs["seed=0"]
    assert child.data.tags["mlflow.parentRunId"] == parent.info.run_id
    assert child.data.tags["team"] == parent.data.tags["team"] == "a"
    assert (parent.info.status, parent.data.metrics["sweep/iqm"]) == ("FINISHED", 1.0)
    assert [file.path for file in client.list_artifacts(parent.info.run_id)] == ["runs.csv"]


def test_a_dead_store_costs_one_warning(caplog):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        settings = {"tracking_uri": f"http://127.0.0.1:{unused.getsockname()[1]}", "experiment": "e"}
        with StudyRun(settings, "sweep", "s") as run:
            run.log_metrics({"a": 1})
    assert run.child_tags == {}
    assert caplog.text.count("The results are kept on disk") == 1


class ThreadCounter(Dial):
    def step(self, action):
        self.pay = torch.get_num_threads()
        return super().step(action)


def train_on_six_cores(*args):
    torch.set_num_threads(6)
    launching._train([], *args)


def test_jobs_share_the_cores(monkeypatch):
    monkeypatch.setattr("lightning_rl.studies.pool.usable_cores", lambda: 6)
    # With OMP_NUM_THREADS set, as it is in tests, a run takes every thread that it is allowed.
    line = f"{OFFLINE} --steps 8 --data.env tests.integration.test_sweep.ThreadCounter"
    with Pool(3, launching.PRELOAD) as pool:
        launcher = Launcher(pool, None, train_on_six_cores)
        launcher.start(0, "run", [read_request(line.split()).config], RunFolder("run"), {})
        launcher.next_ended()
    assert RunFolder("run").read_summary()["metrics"]["train/return"] == 2


ORPHANED = """
import os, pathlib, signal, sys, time
from lightning_rl.studies.pool import Pool

def work(ask):
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(pathlib.Path("saved").touch()))
    ask(os.getpid())
    time.sleep(600)

def die(pid):
    pathlib.Path("pid").write_text(str(pid))
    os.kill(os.getpid(), signal.SIGKILL)

if __name__ == "__main__":
    with Pool(1) as pool:
        pool.start(0, work, answer=die)
        pool.wait()
"""


def test_a_job_saves_and_ends_when_its_parent_is_killed():
    Path("parent.py").write_text(ORPHANED)
    parent = subprocess.run([sys.executable, "parent.py"], env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert parent.returncode == -signal.SIGKILL
    wait_for(lambda: has_ended(int(Path("pid").read_text())), 20)
    assert Path("saved").exists()


SHADOWED = """
import sys
from lightning_rl.studies.pool import Pool

def work(ask):
    return sys.modules["twin"].COPY

if __name__ == "__main__":
    with Pool(1, ["twin"]) as pool:
        print(pool.call(work))
"""


def test_jobs_run_the_parents_copy_of_a_module_that_is_also_installed():
    for copy in ("checkout", "installed"):
        Path(copy).mkdir()
        Path(copy, "twin.py").write_text(f"COPY = {copy!r}")
    Path("checkout/run.py").write_text(SHADOWED)
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(["installed", str(ROOT)])}
    assert subprocess.check_output([sys.executable, "checkout/run.py"], env=variables).strip() == b"checkout"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--grid model.lrr=1,2", "With model.lrr=1: PPO has no option --model.lrr. Did you mean --model.lr"),
        ("--grid model.lr=1e-3,-1", "With model.lr=-1: --model.lr must be above 0"),
        ("--data.env CartPool-v1", "CartPole-v1"),
        ("--grid model.lr", "Cannot read --grid model.lr"),
        ("--grid model.hidden=[1,2", "Cannot read --grid"),
        ("--grid model.lr=1e-3,0.001", "lists a value twice"),
        ("--grid steps=1 --grid steps=2", "names steps twice"),
        ("--grid seed=1,2", "Use --seeds"),
        ("--seed 3", "Use --seeds and --first_seed"),
        ("--run_dir x", "Use --sweep_dir"),
        ("--job 2", "Did you mean --jobs"),
        ("--jobs 0", "--jobs must be at least 1"),
        ("--seeds many", "--seeds must be a whole number, but is many"),
        ("--seeds 1e5", "more than 10,000 runs"),
    ],
)
def test_a_bad_option_is_refused_before_anything_is_written(flags, message):
    with pytest.raises(ConfigError, match=message):
        command(f"sweep {OFFLINE} {flags}")
    assert not any(Path().iterdir())


def test_a_folder_is_not_shared():
    with StudyFolder(Path("s"), "sweep") as study:
        study.save()
    busy = pytest.raises(ConfigError, match=r"Another process is training in s\..*--sweep_dir")
    with FileLock("s/.lock"), busy, StudyFolder(Path("s"), "sweep"):
        pass
    with pytest.raises(ConfigError, match="files that tune did not write"), StudyFolder(Path("s"), "tune"):
        pass


def test_grid_values_may_hold_commas():
    grid = sweep_command.read_grid(["model.hidden=[64,64], [8]", "data.env=my_envs:Arm-v0,'a,b'"])
    assert grid == {"data.env": ["my_envs:Arm-v0", "a,b"], "model.hidden": ["[64,64]", "[8]"]}


def test_each_variant_gets_a_folder_of_its_own_inside_the_sweep():
    labels = ["a=../x", "a=.._x", "a=X", "a=x", "a=" + "y" * 300, "a=" + "y" * 301]
    names = {configs.folder_name(label).lower() for label in labels}
    assert len(names) == len(labels)
    assert all("/" not in name and len(name) < 100 for name in names)


def test_the_default_folder_follows_only_the_options_that_matter():
    config = {"model": {"class_path": "PPO"}, "data": {"env": "CartPole-v1"}, "steps": 10}
    assert configs.default_name(config) == configs.default_name(config | {"threads": 2, "log": {"every": 1}})
    assert configs.default_name(config) != configs.default_name(config | {"steps": 11})
    assert configs.default_name(config) != configs.default_name(config | {"eval": {"every": None}})


def test_an_option_that_was_turned_off_is_not_taken_for_a_new_one():
    off, on = (configs.essentials({"model": {"max_grad_norm": value}}) for value in (None, 0.5))
    assert configs.differences(off, on, on) == ["--model.max_grad_norm was null and is now 0.5"]


def test_folders_keep_the_names_that_earlier_releases_gave_them(monkeypatch):
    def stop(launcher, path, *rest):
        raise InterruptedError(path.as_posix())

    monkeypatch.setattr("lightning_rl.studies.sweep.sweep", stop)
    monkeypatch.setattr("lightning_rl.studies.tune.tune", stop)
    Path("space.yaml").write_text("model.lr: {low: 1e-4, high: 1, log: true}\nmodel.epochs: [1, 2]")
    for line, folder in {
        "sweep --grid model.lr=1,2": "mlruns/sweeps/ppo-cartpole-v1-ecb95910",
        "tune --space space.yaml --trials 1": "mlruns/searches/ppo-cartpole-v1-c7e20e9c",
    }.items():
        with pytest.raises(InterruptedError, match=f"^{folder}$"):
            command(f"{line} --model PPO --data.env CartPole-v1 --steps 1e3")
    assert configs.folder_name("data.env=A-v0 model.lr=1") == "data.env=a-v0_model.lr=1-aac2a1cc"
