"""A team's MLflow server on PostgreSQL, which is reached only over HTTP, artifacts included."""

import contextlib
import glob
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import pytest

import lightning_rl as rl
from lightning_rl.runs import store
from lightning_rl.runs.folder import RunFolder
from lightning_rl.runs.journal import read_entries
from tests.deployments.hosts import await_true
from tests.support.helpers import ROOT, command, same_weights
from tests.support.records import holds_the_curves_of, stored_points
from tests.support.servers import free_port, mlflow_server

pytestmark = pytest.mark.slow
LINE = "--model PPO --data.env CartPole-v1 --eval.video never --eval.episodes 2"
OUTAGE_SECONDS = 60


@pytest.fixture(scope="module")
def database():
    debians = glob.glob("/usr/lib/postgresql/*/bin")
    if not (initdb := shutil.which("initdb", path=os.pathsep.join([*debians, os.environ["PATH"]]))):
        pytest.skip("PostgreSQL is not installed.")
    user, port = "nobody" if os.geteuid() == 0 else None, free_port()  # It refuses to run as root.
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)

        def run(program, *args):
            line = [Path(initdb).with_name(program), "-D", folder, *args]
            subprocess.run(line, user=user, cwd=folder, stdout=subprocess.DEVNULL, check=True)

        run("initdb", "-U", "mlflow", "-A", "trust", "-E", "UTF8")
        run("pg_ctl", "-o", f"-h 127.0.0.1 -p {port} -k {folder}", "-w", "start")
        try:
            yield f"postgresql+psycopg://mlflow@127.0.0.1:{port}/postgres"
        finally:
            run("pg_ctl", "-m", "immediate", "stop")


def test_a_sweep_is_compared_registered_and_loaded_from_an_empty_folder(database, tmp_path, monkeypatch):
    (home := tmp_path / "server").mkdir()
    with mlflow_server(home, database) as port:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", uri := f"http://127.0.0.1:{port}")
        grid = "--seeds 4 --grid model.lr=1e-3,3e-4 --jobs 2 --sweep_dir sweep --mlflow.experiment team"
        command(f"sweep {LINE} --steps 2048 {grid}")
        client = store.open_client(uri)
        runs = {
            (folder := RunFolder(path.parent.resolve())).read_summary()["mlflow_run_id"]: folder
            for path in Path("sweep").rglob("metrics.jsonl")
        }
        assert len(runs) == 8 and all(holds_the_curves_of(client, *run) for run in runs.items())
        run_id, folder = next(iter(runs.items()))
        assert client.get_run(run_id).info.artifact_uri.startswith("mlflow-artifacts:")

        (empty := tmp_path / "empty").mkdir()
        monkeypatch.chdir(empty)
        command("compare --experiment team --output report")
        assert len(Path("report/runs.csv").read_text(encoding="utf-8").splitlines()) == 1 + 8
        assert same_weights(rl.load_policy(run_id), rl.load_policy(folder.path))
        command(f"export {run_id} --register pole")
        (version,) = client.search_model_versions("name = 'pole'")
        assert version.run_id == run_id
        assert not list(empty.rglob("mlflow.db"))


def test_a_minute_without_the_server_loses_nothing_and_holds_up_nothing(database, tmp_path):
    (home := tmp_path / "server").mkdir()
    port, folder = free_port(), RunFolder("run")
    uri = f"http://127.0.0.1:{port}"
    # Steps that wait keep one pace on a busy machine.
    line = f"{LINE} --data.wrappers [benchmarks.scaling.Slow] --steps 1e6"
    line += " --data.num_envs 1 --data.rollout_steps 64"
    line += f" --log.every 256 --eval.every 0 --model.compile false --run_dir run --mlflow.tracking_uri {uri}"

    def delivered():
        runs = client.search_runs([store.experiment_id(client, store.DEFAULT_EXPERIMENT)])
        return max((step for run in runs for _, step, _ in stored_points(client, run.info.run_id)), default=0)

    with contextlib.ExitStack() as cleanup:
        with mlflow_server(home, database, port):
            trainer = subprocess.Popen([sys.executable, ROOT / "run.py", *line.split()])
            cleanup.callback(trainer.kill)
            client = store.open_client(uri)
            await_true(lambda: delivered() >= 6 * 256)
        killed = time.time()
        time.sleep(OUTAGE_SECONDS)
        entries = [entry for entry, _ in read_entries(folder.metrics)]
        with mlflow_server(home, database, port):
            await_true(lambda: delivered() >= entries[-1]["step"])  # While it still trains.
            trainer.terminate()
            assert trainer.wait() == 143
            assert holds_the_curves_of(client, folder.read_summary()["mlflow_run_id"], folder)

    times = {entry["step"]: entry["time"] for entry in entries if entry["step"]}.values()
    before, during = ([b - a for a, b in pairwise(times) if (b > killed) == down] for down in (False, True))
    assert len(during) > 10 and statistics.fmean(during) < 1.25 * statistics.fmean(before)
