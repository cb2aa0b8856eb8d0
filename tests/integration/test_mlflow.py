"""Delivering run folders to MLflow, whatever state it is in."""

import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import markdown
import numpy as np
import pytest

import lightning_rl as rl
from lightning_rl.errors import ConfigError, LightningRLError
from lightning_rl.runs import overview, store
from lightning_rl.runs.delivery import Delivery, deliver
from lightning_rl.runs.folder import RunFolder, read_json, write_json
from lightning_rl.runs.journal import Journal, read_curve
from tests.support.helpers import ROOT, command, fit
from tests.support.processes import CONTEXT, start
from tests.support.user_code import CARTPOLE

SHORT = f"{CARTPOLE} --steps 64"
RUN = RunFolder("run")


def history(client, run_id, metric):
    return sorted((point.step, point.value) for point in client.get_metric_history(run_id, metric))


def handmade(name="run", metrics=None):
    """A folder with two points, without the cost of training."""
    folder = RunFolder(name)
    request = {"uid": name, "start_time": 1.0, "experiment": "e", "run_name": name, "params": {}, "tags": {}}
    write_json(folder.tracking, request)
    journal = Journal(folder.metrics)
    for step in (1, 2):
        journal.write(metrics or {"a": step / 2}, step, 0.0)
    journal.close()
    return folder


@pytest.mark.heavy
def test_the_default_command_solves_cartpole_silently_and_fills_a_new_store():
    bare = {name: value for name, value in os.environ.items() if not name.startswith("SDL_")}
    result = subprocess.run([sys.executable, ROOT / "run.py"], env=bare, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    first, choice, *progress, outcome, where, curves, _ = result.stdout.splitlines()
    assert first.startswith("Training PPO on CartPole-v1") and choice.startswith("Not compiling")
    assert all("/100,000 steps" in line for line in progress)
    assert outcome.startswith("Run solved")

    folder, client = RunFolder(where.split()[-1]), store.open_client(store.resolve_uri())
    summary = folder.read_summary()
    run = client.get_run(summary["mlflow_run_id"])
    assert "mlflow ui, then open" in curves
    assert curves.endswith(f"/experiments/{run.info.experiment_id}/runs/{run.info.run_id}/model-metrics")
    assert (run.info.status, run.data.tags["status"]) == ("FINISHED", "solved")
    assert (run.data.params["model"], run.data.params["solved.at"]) == ("PPO", "475.0")
    assert {"version.torch", "version.lightning_rl"} <= set(run.data.tags)
    assert {name for name in run.data.metrics if not name.startswith("system/")} == set(summary["metrics"])
    assert history(client, run.info.run_id, "eval/return") == read_curve(folder.metrics, "eval/return")
    artifacts = {item.path for item in client.list_artifacts(run.info.run_id)}
    assert artifacts == {"config.yaml", "summary.json", "policy.ckpt", "checkpoints", "videos", "curve.svg"}
    assert run.info.artifact_uri.startswith(Path("mlruns").resolve().as_uri())


@pytest.mark.heavy
@pytest.mark.parametrize("hanging", [False, True], ids=["dead", "hanging"])
def test_a_broken_server_does_not_stop_training_and_sync_delivers_later(hanging, tracking_uri, caplog):
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if hanging:
            server.listen()
        uri = f"http://me:secret@127.0.0.1:{server.getsockname()[1]}"
        # Training that waited for an answer would not end.
        command(f"{SHORT} --run_dir run --mlflow.tracking_uri {uri} --mlflow.wait_seconds 0.5")
        assert (RUN.read_summary()["status"], RUN.read_summary()["mlflow_run_id"]) == ("finished", None)
        assert sum("sync run" in message for message in caplog.messages) == 1
        if not hanging:
            with pytest.raises(LightningRLError, match="Cannot deliver") as failure:
                command(f"sync run --mlflow.tracking_uri {uri}")
            assert "secret" not in str(failure.value)
    assert "secret" not in caplog.text
    assert not [path for path in RUN.path.rglob("*") if path.is_file() and b"secret" in path.read_bytes()]

    command(f"sync run --mlflow.tracking_uri {tracking_uri}")
    command("sync run")
    client, run_id = store.open_client(tracking_uri), RUN.read_summary()["mlflow_run_id"]
    assert history(client, run_id, "loss/value") == read_curve(RUN.metrics, "loss/value") != []
    assert client.get_run(run_id).info.status == "FINISHED"


def test_an_extended_run_keeps_its_parameters_and_adds_the_new_ones(tracking_uri):
    subprocess.run("git init -q && git -c user.name=a -c user.email=a commit -qm a --allow-empty", shell=True)
    run_id = deliver(fit(f"{SHORT} --model.lr 0.5 --mlflow.tags.note 007"), tracking_uri)
    assert deliver(fit("--steps 96 --model.lr 0.25"), tracking_uri) == run_id
    data = store.open_client(tracking_uri).get_run(run_id).data
    assert (data.params["model.lr"], data.params["model.lr.from_step_64"]) == ("0.5", "0.25")
    assert data.tags["note"] == "007"
    assert len(data.tags["mlflow.source.git.commit"]) == 40


def test_a_failed_run_is_marked_and_has_its_traceback(tracking_uri):
    with pytest.raises(LightningRLError):
        fit(f"{SHORT} --data.env tests.support.user_code:Breaking --eval.every 0")
    client, run_id = store.open_client(tracking_uri), deliver(RUN, tracking_uri)
    assert client.get_run(run_id).info.status == "FAILED"
    assert "error.txt" in {item.path for item in client.list_artifacts(run_id)}
    assert "the arm fell off" in RUN.error.read_text()


def test_delivery_can_be_cut_off_anywhere_and_repeated(tracking_uri):
    folder = handmade(metrics={"a": 1.0, "bad (name)/../x": 2.0, "nan": float("nan")})
    delivery = Delivery(folder, tracking_uri)
    delivery.push()
    folder.delivered.unlink()
    assert deliver(folder, tracking_uri) == delivery.run_id
    assert history(delivery.client, delivery.run_id, "a") == [(1, 1.0), (2, 1.0)]
    assert set(delivery.client.get_run(delivery.run_id).data.metrics) == {"a", "bad _name_/_/x"}


def test_a_line_cut_by_a_kill_is_dropped():
    folder = handmade()
    folder.metrics.write_bytes(folder.metrics.read_bytes()[:-9])
    assert read_curve(folder.metrics, "a") == [(1, 0.5)]
    assert read_curve(handmade().metrics, "a") == [(1, 0.5), (2, 1.0)]


@pytest.mark.parametrize("change", ["delete run", "delete experiment", "rename experiment"])
def test_what_was_deleted_in_mlflow_is_delivered_again(change, tracking_uri):
    folder, client = handmade(), store.open_client(tracking_uri)
    first = client.get_run(deliver(folder, tracking_uri)).info
    if change == "delete run":
        client.delete_run(first.run_id)
    elif change == "delete experiment":
        client.delete_experiment(first.experiment_id)
    else:
        client.rename_experiment(first.experiment_id, "other")
    run_id = deliver(folder, tracking_uri)
    assert [run.info.run_id for run in client.search_runs([first.experiment_id])] == [run_id]
    assert history(client, run_id, "a") == [(1, 0.5), (2, 1.0)]


def deliver_together(name, barrier):
    barrier.wait()
    deliver(RunFolder(name), store.resolve_uri())


@pytest.mark.heavy
def test_processes_that_start_together_on_a_new_store_all_succeed():
    folders, barrier = [handmade(name) for name in "abc"], CONTEXT.Barrier(3)
    processes = [start(deliver_together, name, barrier) for name in "abc"]
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0, 0, 0]
    client = store.open_client(store.resolve_uri())
    runs = client.search_runs([client.get_experiment_by_name("e").experiment_id])
    assert {run.info.run_id for run in runs} == {read_json(folder.delivered)["run_id"] for folder in folders}
    assert len(runs) == 3


def test_the_store_is_the_option_then_the_environment_then_the_runs_own_then_the_default(monkeypatch):
    assert store.resolve_uri() == f"sqlite:///{Path('mlflow.db').resolve()}"
    own = {"uri": "sqlite:///a.db"}
    assert store.resolve_uri(None, own).endswith("/mlflow.db")  # Its own is gone.
    Path("a.db").touch()
    assert store.resolve_uri(None, own).endswith("/a.db")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///b.db")
    assert store.resolve_uri(None, own).endswith("/b.db")
    assert store.resolve_uri("sqlite:///c.db", own).endswith("/c.db")
    with pytest.raises(ConfigError, match="not a run folder"):
        command("sync nowhere")


@pytest.mark.heavy
def test_a_runs_page_explains_the_run(tracking_uri, monkeypatch):
    import mlflow

    monkeypatch.setenv("LOGNAME", "someone")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", tracking_uri)
    subprocess.run(
        "git init -q && git -c user.name=a -c user.email=a@b commit -qm a --allow-empty", shell=True
    )
    rl.record("data", "CartPole-v1", episodes=5)
    line = "--model BC --data.dataset data --data.env CartPole-v1 --steps 20 --run_dir run"
    command(line)
    client, summary = store.open_client(tracking_uri), RUN.read_summary()
    for _ in range(2):  # Delivered again, nothing is doubled.
        run = client.get_run(summary["mlflow_run_id"])
        (dataset,), (model,) = run.inputs.dataset_inputs, run.outputs.model_outputs
        command("sync run")
    tags = run.data.tags
    assert (tags["mlflow.user"], run.info.user_id, tags["mlflow.source.type"]) == (
        "someone",
        "someone",
        "LOCAL",
    )
    assert tags["mlflow.source.name"] and len(tags["mlflow.source.git.commit"]) == 40
    parts = (
        "**BC** on **data**: finished at step 20",
        f"**{summary['metrics']['eval/return']:.5g}**",
        line,
        "curve.svg",
    )
    assert all(part in tags["mlflow.note.content"] for part in parts)
    assert (
        ElementTree.parse(client.download_artifacts(run.info.run_id, "curve.svg", ".")).find("{*}polyline")
        is not None
    )
    assert (dataset.dataset.name, json.loads(dataset.dataset.profile)["episodes"]) == ("data", 5)
    assert run.data.metrics["system/system_memory_usage_megabytes"] > 0

    assert model.step == summary["best"]["step"]
    seen = np.random.default_rng(0).normal(size=(20, 4)).astype(np.float32)
    loaded = mlflow.pyfunc.load_model(client.get_logged_model(model.model_id).artifact_location)
    assert loaded.predict(seen).tolist() == rl.load_policy("run", "best").predict(seen)[0].tolist()

    client.set_tag(run.info.run_id, "mlflow.note.content", "Mine.")
    command("sync run")
    assert client.get_run(run.info.run_id).data.tags["mlflow.note.content"] == "Mine."


def test_a_users_text_stays_text_in_the_description():
    request = {
        "current": {"model": "<b>M</b>", "data.env": "![x](http://y)"},
        "command": "run ` '\n\n<i>' ``",
    }
    page = markdown.markdown(overview.describe(request, {}, "id"))
    assert set(re.findall(r"<(\w+)", page)) == {"p", "strong", "code"}
