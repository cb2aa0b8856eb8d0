"""What macOS and Windows need, as far as Linux can show it."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest

from lightning_rl.runs import keys, sharing, store
from lightning_rl.runs.folder import RunFolder, write_text
from lightning_rl.studies.results import read_experiment
from tests.support.helpers import ROOT, command, fit
from tests.support.user_code import CARTPOLE


@pytest.mark.heavy
@pytest.mark.parametrize("system", ["win32", "darwin"])
def test_nothing_of_the_standard_library_is_used_where_it_is_missing(system, tmp_path):
    """Typeshed knows what each system has."""
    (tmp_path / "control.py").write_text("import os\nos.pidfd_open(1)\n")
    options = f"--platform {system} --no-site-packages --ignore-missing-imports --cache-dir {tmp_path}"
    line = [sys.executable, "-m", "mypy", *options.split(), "lightning_rl", tmp_path / "control.py"]
    found = subprocess.run(line, cwd=ROOT, capture_output=True, text=True, check=False).stdout.splitlines()
    missing = [x for x in found if "error: Module" in x and "has no attribute" in x]
    assert len(missing) == 1 and "control.py" in missing[0], missing


def test_a_save_waits_for_a_reader_where_the_system_makes_it(monkeypatch):
    def as_on_windows(source, target, replace=os.replace):
        if str(target.resolve()) in {file.path for file in psutil.Process().open_files()}:
            raise PermissionError(13, "Access is denied")
        replace(source, target)

    monkeypatch.setattr(os, "replace", as_on_windows)
    monkeypatch.setattr(sharing, "READERS_BLOCK", True)
    write_text(path := Path("summary.json"), "old")
    with path.open() as reader:
        threading.Timer(0.2, reader.close).start()
        write_text(path, "new")
        assert reader.closed and path.read_text() == "new"
    monkeypatch.setattr(sharing, "PATIENCE_SECONDS", 0.1)
    with path.open(), pytest.raises(PermissionError):
        write_text(path, "newer")
    assert path.read_text() == "new"


def test_a_run_from_windows_has_no_colon_in_a_key_and_is_read_elsewhere(tracking_uri, monkeypatch):
    folder = fit(f"{CARTPOLE} --steps 64 --mlflow.tags '{{\"team:name\": x}}'")
    with folder.metrics.open("a") as journal:
        print('{"step": 64, "time": 1, "seconds": 1, "metrics": {"a:b": 7}}', file=journal)
    with monkeypatch.context() as windows:
        windows.setattr(keys, "COLONS", False)
        windows.setattr("mlflow.utils.validation.is_windows", lambda: True)
        command("sync run")
    data = store.open_client(tracking_uri).get_run(RunFolder("run").read_summary()["mlflow_run_id"]).data
    assert data.metrics["a_b"] == 7 and data.tags["team_name"] == "x"
    assert [run.curve for run in read_experiment(tracking_uri, "lightning_rl", "a:b")] == [[(64, 7)]]


@pytest.mark.heavy
def test_help_is_printed_to_a_file_in_an_encoding_that_lacks_its_letters():
    line = [sys.executable, ROOT / "run.py", "--model.help", "PPO"]
    printed = subprocess.check_output(line, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert rb"\u03bb of generalised" in b" ".join(printed.split())
