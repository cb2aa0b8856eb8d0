"""`compare` with a real MLflow store."""

import shutil
from pathlib import Path

import pytest

from lightning_rl.errors import ConfigError
from lightning_rl.runs import store
from lightning_rl.runs.delivery import deliver
from lightning_rl.runs.folder import write_json
from lightning_rl.runs.store import ROLE_TAG
from lightning_rl.studies.results import METRIC
from tests.support.helpers import command
from tests.support.runs import Page, write_run, write_runs
from tests.support.sweeps import rows


def test_an_experiment_is_read_from_mlflow_alone_and_gets_the_report(tracking_uri):
    folders = [*write_runs("runs/a", [1, 3]), write_run("runs/b", 7, lr=0.2), write_run("runs/trial", 99)]
    for folder in folders:
        tags = {ROLE_TAG: "trial"} if folder.path.name == "trial" else {}
        request = {"uid": str(folder.path), "start_time": 0, "run_name": "r", "params": {}, "tags": tags}
        write_json(folder.tracking, request | {"experiment": "study"})
        deliver(folder, tracking_uri)
    shutil.rmtree("runs")
    command("compare --experiment study --output out")
    assert sorted(row[METRIC] for row in rows("out/runs.csv")) == ["1", "3", "7"]
    assert len(Page("out/report.html").sources) == 2

    client = store.open_client(tracking_uri)
    (run,) = client.search_runs([store.experiment_id(client, "study")], f"tags.`{ROLE_TAG}` = 'compare'")
    assert {file.path for file in client.list_artifacts(run.info.run_id)} == {"report.html", "runs.csv"}
    assert run.data.metrics["compare/PPO model.lr_0.1/iqm"] == 2
    with pytest.raises(ConfigError, match=r"no experiment studdy\. Did you mean study"):
        command("compare --experiment studdy")


def test_the_report_goes_where_the_runs_went(tracking_uri):
    elsewhere = f"sqlite:///{Path(shutil.copy('mlflow.db', 'other.db')).resolve()}"
    request = {"uri": elsewhere, "experiment": "theirs", "current": {"mlflow.enabled": False}}
    write_json(write_run("r", 1).tracking, request)
    client = store.open_client(elsewhere)
    command("compare r")
    assert client.get_experiment_by_name("theirs") is None  # They were kept out of MLflow.
    command("compare r --mlflow.enabled True")
    assert len(client.search_runs([client.get_experiment_by_name("theirs").experiment_id])) == 1
