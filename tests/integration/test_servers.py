"""Delivery to a real MLflow server that limits and refuses, and the secrets that reach it."""

import itertools
import os
import shutil
import socket
import subprocess
import sys
import time
import traceback
import zipfile
from pathlib import Path

import psutil
import pytest
from lightning.pytorch.callbacks import LambdaCallback

from lightning_rl import PPO, default_callbacks
from lightning_rl.errors import ConfigError, LightningRLError
from lightning_rl.runs import store
from lightning_rl.runs.folder import RunFolder
from tests.support.helpers import command, fit, train
from tests.support.records import holds_the_curves_of
from tests.support.resuming import fit_with
from tests.support.servers import Proxy, mlflow_server
from tests.support.user_code import CARTPOLE

RUN = RunFolder("run")
LINE = f"{CARTPOLE} --steps 64"
SECRET = "hunter2"


@pytest.fixture(scope="module")
def server(empty_store, tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    shutil.copy(empty_store, folder / "mlflow.db")
    with mlflow_server(folder) as port:
        yield port, folder


@pytest.fixture
def proxy(server):
    yield (proxy := Proxy(server[0]))
    proxy.close()


@pytest.fixture
def client(server):
    return store.open_client(f"http://127.0.0.1:{server[0]}")


@pytest.fixture
def closed_port():
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        yield ours.getsockname()[1]


def the_run(client):
    run = client.get_run(RUN.read_summary()["mlflow_run_id"])
    assert holds_the_curves_of(client, run.info.run_id, RUN)
    return run.info, {file.path for file in client.list_artifacts(run.info.run_id)}


def leaks(*folders):
    """The files that hold the secret."""

    def content(path):
        if not zipfile.is_zipfile(path):
            return path.read_bytes()
        with zipfile.ZipFile(path) as archive:
            return b"".join(map(archive.read, archive.namelist()))

    files = [path for folder in folders for path in Path(folder).rglob("*") if path.is_file()]
    assert files
    return [path for path in files if SECRET.encode() in content(path)]


@pytest.mark.heavy
@pytest.mark.parametrize("refusal", [413, Proxy.HANG_UP], ids=["413", "hanging up"])
def test_a_refused_artifact_holds_up_nothing_else(refusal, proxy, client, caplog, monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR", "0")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_JITTER", "0")
    proxy.rule = lambda path, body: refusal if len(body) > 500_000 else None
    RUN.artifacts.mkdir(parents=True)
    (RUN.artifacts / "big.bin").write_bytes(bytes(600_000))
    command(f"{LINE} --run_dir run --mlflow.tracking_uri {proxy.uri} --mlflow.wait_seconds 200")
    info, artifacts = the_run(client)
    assert info.status == "FINISHED" and artifacts >= {"policy.ckpt", "summary.json", "checkpoints"}
    (notice,) = [message for message in caplog.messages if "refused big.bin" in message]
    assert "413" in notice or refusal == Proxy.HANG_UP
    with pytest.raises(LightningRLError, match=r"Cannot deliver all of run .* refused big\.bin"):
        command("sync run")
    proxy.rule = lambda path, body: None
    command("sync run")
    assert the_run(client)[1] == artifacts | {"big.bin"}


@pytest.mark.heavy
@pytest.mark.parametrize("readers_block", [True, False])
def test_on_windows_delivery_keeps_no_file_open_while_it_waits(readers_block, proxy, client, monkeypatch):
    """The other case shows that an open file would be noticed."""
    monkeypatch.setattr("lightning_rl.runs.sharing.READERS_BLOCK", readers_block)
    monkeypatch.setattr("lightning_rl.runs.delivery.ENTRIES_PER_WRITE", 1)
    home, held = fit(LINE).path.resolve(), set()
    proxy.rule = lambda *_: held.update(Path(file.path) for file in psutil.Process().open_files())
    command(f"sync run --mlflow.tracking_uri {proxy.uri}")
    names = {path.name for path in held if path.is_relative_to(home) and not path.name.endswith(".lock")}
    assert "policy.ckpt" in the_run(client)[1]
    assert not names if readers_block else "policy.ckpt" in names


@pytest.mark.heavy
def test_a_server_that_asks_us_to_slow_down_is_waited_for(proxy, client, monkeypatch):
    count, times = itertools.count(), []

    def limit(path, body):
        times.append(time.monotonic())
        return 429 if next(count) in (0, 1, 8, 9, 15) else None

    proxy.rule = limit
    command(f"sync {fit(LINE).path} --mlflow.tracking_uri {proxy.uri}")
    assert the_run(client)[0].status == "FINISHED" and len(proxy.refused) == 5
    assert times[9] - times[8] >= 1  # As Retry-After asks.

    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
    proxy.rule = lambda path, body: 429
    with pytest.raises(LightningRLError, match="code 429"):
        command("sync run")


@pytest.mark.usefixtures("empty_store")  # MLflow is imported before the clock starts.
def test_a_dead_server_is_not_waited_for(closed_port):
    fit(LINE)
    start = time.monotonic()
    with pytest.raises(LightningRLError, match="Cannot deliver"):
        command(f"sync run --mlflow.tracking_uri http://127.0.0.1:{closed_port}")
    assert time.monotonic() - start < 15  # The retries would take 30 s.


@pytest.mark.heavy
def test_a_user_who_may_see_only_one_experiment_needs_no_other(proxy, client, caplog):
    def only_mine(path, body):
        return 403 if "/experiments/" in path and b"mine" not in path.encode() + body else None

    proxy.rule = only_mine
    fit(f"{LINE} --mlflow.experiment mine")
    for line in ("sync run", "evaluate run --episodes 1", "compare --experiment mine"):
        command(f"{line} --mlflow.tracking_uri {proxy.uri}")
    assert the_run(client)[0].status == "FINISHED" and proxy.refused == [] and "MLflow" not in caplog.text


@pytest.mark.heavy
def test_a_model_is_registered_where_the_environment_says(proxy, client, tracking_uri, monkeypatch, capfd):
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", "sqlite:///mlflow.db")
    line = f"export {fit(LINE).path} --register pole --mlflow.tracking_uri {proxy.uri}"
    command(line)
    assert f"models:/pole/1 in {tracking_uri}\n" in capfd.readouterr().out
    assert [model.name for model in store.open_client(tracking_uri).search_registered_models()] == ["pole"]
    assert not client.search_registered_models()

    monkeypatch.setenv("MLFLOW_REGISTRY_URI", proxy.uri.replace("//", f"//me:{SECRET}@"))
    proxy.rule = lambda path, body: 403 if "registered-models" in path else None
    with pytest.raises(LightningRLError, match="403") as failure:
        command(line)
    assert SECRET not in "".join(traceback.format_exception(failure.value)) and not leaks(".")


URIS = {
    f"postgresql://user:ab/{SECRET}@localhost/db": "postgresql://localhost/db",
    f"postgresql://user:{SECRET}?#: x@localhost:5/db": "postgresql://localhost:5/db",
    f"mysql+pymysql://[::1]/db?password={SECRET}&charset=utf8": "mysql+pymysql://[::1]/db?charset=utf8",
    f"mssql+pyodbc://localhost/?odbc_connect=UID%3Da%3BPWD%3D{SECRET}": "mssql+pyodbc://localhost/",
    f"https://{SECRET}@localhost/a": "https://localhost/a",
    f"http://me:a@{SECRET}@localhost:5": "http://localhost:5",
    f"http://localhost/a?access_token={SECRET}": "http://localhost/a",
}
UNCLEAR = [
    f"postgresql://user:a@{SECRET}@localhost/db",
    f"postgresql://user:a@{SECRET}/b@localhost/db",
    f"http://me:{SECRET}/cd@localhost",
    f"http://me:{SECRET}#cd@localhost",
    f"http://me:/{SECRET}@localhost",
    f"me:{SECRET}@localhost:5000",
]


@pytest.mark.parametrize(("uri", "public"), URIS.items(), ids=range(len(URIS)))
def test_no_secret_reaches_a_run_folder(uri, public, capfd, caplog):
    def fail(trainer, model):
        raise RuntimeError(f"Cannot reach '{uri}', twice")

    line = f"{LINE} '--mlflow.tracking_uri={uri}'"
    command(f"{line} --print_config")
    with pytest.raises(RuntimeError):
        fit_with(line, LambdaCallback(on_fit_end=fail))
    assert (
        RUN.read_config()["mlflow"]["tracking_uri"] == public
        and f"'{public}', twice" in RUN.error.read_text()
    )
    assert not leaks(".") and SECRET not in "".join(capfd.readouterr()) + caplog.text


@pytest.mark.parametrize("uri", UNCLEAR, ids=range(len(UNCLEAR)))
def test_a_uri_whose_password_has_no_clear_end_is_refused_without_it(uri):
    with pytest.raises(ConfigError, match=r"%40|plain path") as refusal:
        store.resolve_uri(uri)
    assert SECRET not in "".join(traceback.format_exception(refusal.value)) + store.public(uri)


@pytest.mark.parametrize(
    "uri", ["sqlite:////home/a@b/m.db", "https://host/@me/mlflow", "databricks://a:b", "mysql://h/d?a=1"]
)
def test_a_uri_without_secrets_stays_as_it_is(uri):
    assert store.public(uri) == store.resolve_uri(uri) == uri


def test_no_secret_reaches_a_folder_from_python_or_the_environment(monkeypatch):
    uri = next(iter(URIS))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    callbacks = default_callbacks(mlflow={"tracking_uri": uri, "enabled": False})
    train(PPO(hidden=[8], epochs=1), "CartPole-v1", 32, callbacks, num_envs=2, rollout_steps=16)
    assert Path("checkpoints/last.ckpt").exists() and not leaks(".")


@pytest.mark.parametrize("line", ["sync run", "compare --experiment e", f"evaluate {'0' * 32}"])
def test_no_secret_is_in_the_traceback_from_a_dead_server(line, closed_port):
    fit(LINE)
    with pytest.raises(LightningRLError, match=f"127.0.0.1:{closed_port}") as failure:
        command(f"{line} --mlflow.tracking_uri 'http://me:a {SECRET}@127.0.0.1:{closed_port}'")
    assert SECRET not in "".join(traceback.format_exception(failure.value))


def test_no_secret_is_in_the_message_about_a_slip():
    line = [sys.executable, "-m", "lightning_rl", "--steps", "1", next(iter(URIS))]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    errors = subprocess.run(line, env=environment, capture_output=True, text=True).stderr
    assert "Unexpected argument postgresql://localhost/db." in errors


@pytest.mark.heavy
def test_no_secret_reaches_a_sweep_a_logger_or_the_server(server, proxy, capfd, caplog):
    uri = proxy.uri.replace("//", f"//me:{SECRET}@")
    logger = f"--trainer.logger MLFlowLogger --trainer.logger.tracking_uri {uri}"
    command(f"{LINE} {logger} --print_config")
    command(f"sweep {LINE} --seeds 1 --sweep_dir s --mlflow.tracking_uri {uri} --mlflow.wait_seconds 200")
    assert RunFolder("s/seed_0").read_summary()["mlflow_run_id"]
    proxy.rule = lambda path, body: 403
    for line in ("evaluate s/seed_0 --episodes 1", "compare s"):
        command(f"{line} --mlflow.tracking_uri {uri}")
    for line in (
        "sync s/seed_0",
        "compare --experiment e",
        "export s/seed_0 --register a",
        f"evaluate {'0' * 32}",
    ):
        with pytest.raises(LightningRLError, match="403") as failure:
            command(f"{line} --mlflow.tracking_uri {uri}")
        assert SECRET not in "".join(traceback.format_exception(failure.value))
    assert not leaks(".", server[1]) and SECRET not in "".join(capfd.readouterr()) + caplog.text
