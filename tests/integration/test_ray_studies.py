import os
import signal
import sys
from pathlib import Path

import psutil
import pytest

from lightning_rl.backend.ray_cluster import _private_instance
from lightning_rl.errors import ConfigError, TrainingError
from lightning_rl.runs import store
from lightning_rl.runs.folder import RunFolder
from lightning_rl.studies.ray_pool import RayPool
from tests.support import ray_jobs
from tests.support.cluster import alive, only_loopback, survivors
from tests.support.helpers import ROOT, command, same_weights
from tests.support.sweeps import OFFLINE, TINY, interrupt, rows, started, wait_for


@pytest.fixture(scope="module")
def address():
    """A cluster that began in another folder, with nothing of a test's environment."""
    with _private_instance(dashboard=False, cpus=2) as address:
        yield address


@pytest.mark.heavy
def test_a_sweep_on_a_private_instance_makes_the_same_runs_as_a_local_one(tracking_uri, capfd):
    line = f"sweep {TINY} --seeds 1 --first_seed 4"
    before = set(psutil.Process().children(recursive=True))
    Path("crash 2").touch()
    with pytest.raises(TrainingError, match=r"1 of 2 runs failed.*pay=2 seed=4: .* signal 9"):
        command(f"{line} --engine ray --grid data.env_kwargs.pay=2,1 --sweep_dir s")
    assert "ray" not in "".join(capfd.readouterr()).lower()
    assert not alive(set(psutil.Process().children(recursive=True)) - before)

    command(f"{line} --sweep_dir local --mlflow.enabled false")
    child = RunFolder("s/data.env_kwargs.pay=1/seed_4")
    assert same_weights(child, RunFolder("local/seed_4"))
    assert "Run finished" in (child.path / "output.txt").read_text()
    client = store.open_client(tracking_uri)
    run = client.get_run(child.read_summary()["mlflow_run_id"])
    assert client.get_run(run.data.tags["mlflow.parentRunId"]).info.run_name == "s"


@pytest.mark.slow
def test_a_search_on_a_cluster_saves_on_ctrl_c_resumes_and_prunes(address, capsys):
    Path("space.yaml").write_text("data.env_kwargs.pay: {low: 1.0, high: 2}")
    # With this seed, the first trial pays more than the second.
    line = f"tune {OFFLINE} --space space.yaml --tune_dir t --trials 2 --startup_trials 1 --seed 3"
    line += f" --confirm_seeds 0 --engine ray --ray_address {address}"
    interrupt(line)
    assert RunFolder("t/trials/trial_000").read_summary()["status"] == "interrupted"
    command(line)
    assert started(capsys) == ["trial 0: starting", "trial 0: resuming", "trial 1: starting"]
    assert [row["state"] for row in rows("t/trials.csv")] == ["complete", "pruned"]
    assert RunFolder("t/trials/trial_001").read_summary()["env_steps"] == 16


@pytest.mark.heavy
def test_each_job_gets_its_own_answers_in_our_folder_and_may_start_workers(address, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///ours.db")
    monkeypatch.setenv("UNRELATED", "1")
    with RayPool(2, address=address) as pool:
        for key in "ab":
            pool.start(key, ray_jobs.converse, Path(key, "log"), lambda question, key=key: key * question)
        assert pool.full
        ended = dict(pool.wait() for _ in "ab")
        assert [ended[key].value for key in "ab"] == [["a", "aa"], ["b", "bb"]]
        folder, variables = pool.call(ray_jobs.surroundings)
        assert folder == os.getcwd() and variables["MLFLOW_TRACKING_URI"] == "sqlite:///ours.db"
        assert "UNRELATED" not in variables
    assert Path("a/log").read_text() == "from a worker\n"


@pytest.mark.slow
def test_jobs_reserve_their_threads_and_need_our_files(address):
    with RayPool(2, address=address) as pool:
        assert "wait until one joins" in pool.make_room(3)
        assert pool.make_room(2) is None
        pool.start("first", ray_jobs.save_when_stopped, Path("first/log"))
        wait_for(Path("pid").exists)
        pool.start("second", ray_jobs.surroundings, Path("second/log"))
        assert pool.wait(1) is None
        Path("second/log").unlink()
        os.kill(int(Path("pid").read_text()), signal.SIGTERM)
        ended = dict(pool.wait() for _ in range(2))
    assert ended["second"].stopped and "shared file system" in str(ended["second"].error)


@pytest.mark.heavy
def test_a_lost_worker_is_not_blamed_on_its_job_which_saves(address):
    with RayPool(1, address=address) as pool:
        pool.start(0, ray_jobs.save_when_stopped, Path("log"))
        wait_for(Path("pid").exists)
        job = psutil.Process(int(Path("pid").read_text()))
        job.parent().parent().kill()  # Between them is the fork server.
        _, outcome = pool.wait()
    assert outcome.stopped and "WorkerCrashedError" in str(outcome.error)
    assert not survivors([job]) and Path("saved").exists()


def start_driver(*args):
    """A process whose one job is running, and all the processes under it."""
    line = [sys.executable, "-m", "tests.support.ray_jobs", *args]
    driver = psutil.Popen(line, env=os.environ | {"PYTHONPATH": str(ROOT)}, start_new_session=True)
    wait_for(Path("pid").exists)
    return driver, driver.children(recursive=True)


@pytest.mark.heavy
def test_a_killed_driver_leaves_a_saved_job_and_no_process():
    driver, family = start_driver("save_when_stopped")
    assert int(Path("pid").read_text()) in [process.pid for process in family]
    assert only_loopback([driver, *family])
    os.killpg(driver.pid, signal.SIGKILL)
    driver.wait()
    assert not survivors(family) and Path("saved").exists()


@pytest.mark.slow
def test_a_second_signal_does_not_wait_for_the_save(address):
    driver, _ = start_driver("never_save", address)
    job = psutil.Process(int(Path("pid").read_text()))
    driver.terminate()
    wait_for(Path("asked").exists)
    with pytest.raises(psutil.TimeoutExpired):
        driver.wait(3)
    assert alive([job])
    driver.terminate()
    assert driver.wait(30) == 128 + signal.SIGTERM
    assert not survivors([job], 0)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--ray_address 127.0.0.1:1", "--ray_address needs --engine ray"),
        ("--ray_dashboard", "--ray_dashboard needs --engine ray"),
        ("--engine dask", "invalid choice"),
        ("--engine ray --ray_address head", "HOST:PORT"),
    ],
)
def test_a_bad_engine_is_refused_before_anything_is_written(flags, message):
    with pytest.raises(ConfigError, match=message):
        command(f"sweep {OFFLINE} {flags}")
    assert not any(Path().iterdir())
