import multiprocessing
import os
import shutil

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["MLFLOW_MODEL_CATALOG_URI"] = ""
os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true"}
os.environ["SDL_VIDEODRIVER"] = "dummy"
os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    """Every test works in a folder of its own, where `mlflow.db` and `mlruns/` land."""
    monkeypatch.chdir(tmp_path)
    os.environ.pop(
        "MLFLOW_TRACKING_URI", None
    )  # MLflow sets it for a store that a test opens by its own API.
    monkeypatch.setenv("LIGHTNING_RL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))


@pytest.fixture(scope="session")
def empty_store(tmp_path_factory):
    from lightning_rl.runs import store

    database = tmp_path_factory.mktemp("store") / "mlflow.db"
    store.open_client(f"sqlite:///{database}")
    return database


@pytest.fixture
def tracking_uri(empty_store, tmp_path):
    """The default store of the test's folder, copied from a template since creating one takes seconds."""
    shutil.copy(empty_store, tmp_path / "mlflow.db")
    return f"sqlite:///{tmp_path / 'mlflow.db'}"


@pytest.fixture
def quick_workers():
    """Runners are forked from the server that has the imports done, which saves seconds each."""
    from tests.support import processes

    processes.start(int).join()
    before = multiprocessing.get_start_method()
    multiprocessing.set_start_method("forkserver", force=True)
    yield
    multiprocessing.set_start_method(before, force=True)
