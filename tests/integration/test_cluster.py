import contextlib
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from lightning_rl.backend import ray_cluster as cluster
from lightning_rl.backend.ray_cluster import connected
from lightning_rl.errors import ConfigError, LightningRLError
from tests.support.cluster import alive, only_loopback, survivors

ROOT = Path(__file__).resolve().parents[2]

#: As `sitecustomize`, in every Python process: note and refuse any host but this one.
GUARD = """
import os, sys

def check(event, args):
    if event in ("socket.connect", "socket.bind", "socket.sendto") and isinstance(args[1], tuple):
        host = args[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = args[0]
    else:
        return
    with open(os.path.join(os.path.dirname(__file__), "hosts"), "a") as file:
        print(host, file=file)
    if host not in ("127.0.0.1", "::1", "localhost"):
        raise OSError(f"{host} is not loopback")

sys.addaudithook(check)
"""

DRIVER = """
import os, signal, sys
sys.path.insert(0, "elsewhere")
from lightning_rl.backend.ray_cluster import connected

STOPS = signal.SIGINT, signal.SIGTERM, signal.SIGUSR1
received = []
for number in STOPS:
    signal.signal(number, lambda number, _: received.append(number))

class Worker:
    def names(self):
        import beside, far
        return beside.NAME + far.NAME, os.getcwd(), os.environ["RAY_USAGE_STATS_ENABLED"]

with connected(cpus=3) as ray:
    assert "torch" not in sys.modules and ray.cluster_resources()["CPU"] == 3
    worker = ray.remote(Worker).remote()
    assert ray.get(worker.names.remote()) == ("ab", os.getcwd(), "0")
    for number in STOPS:
        os.killpg(0, number)
    print(ray.get_runtime_context().gcs_address, flush=True)
    sys.stdin.readline()
    assert ray.get(worker.names.remote())[0] == "ab"
os.kill(os.getpid(), signal.SIGTERM)
assert sorted(received) == sorted([*STOPS, signal.SIGTERM])
"""


@contextlib.contextmanager
def running_driver():
    """Yield a process that has a private instance with a busy worker, and all the processes under it."""
    Path("elsewhere").mkdir()
    Path("guard").mkdir()
    Path("guard/sitecustomize.py").write_text(GUARD)
    Path("beside.py").write_text("NAME = 'a'")
    Path("elsewhere/far.py").write_text("NAME = 'b'")
    environment = {name: value for name, value in os.environ.items() if name != "RAY_USAGE_STATS_ENABLED"}
    environment["PYTHONPATH"] = os.pathsep.join([os.path.abspath("guard"), str(ROOT)])
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    line = [sys.executable, "-c", DRIVER]
    with subprocess.Popen(line, env=environment, text=True, start_new_session=True, **pipes) as driver:
        try:
            driver.address = driver.stdout.readline().strip()
            assert driver.address, driver.stderr.read()
            yield driver, psutil.Process(driver.pid).children(recursive=True)
        finally:
            driver.kill()


@pytest.mark.heavy
def test_a_private_instance_is_quiet_on_loopback_outlasts_signals_and_ends_with_its_block():
    with running_driver() as (driver, family):
        assert sum(process.name().startswith(("ray::Worker", "ray::IDLE")) for process in family) == 1
        assert only_loopback([psutil.Process(driver.pid), *family])
        assert driver.communicate("\n") == ("", "")
        assert driver.returncode == 0
        assert not survivors(family, 5)
    assert {"127.0.0.1"} <= set(Path("guard/hosts").read_text().split()) <= {"127.0.0.1", "::1", "localhost"}


@pytest.mark.heavy
def test_a_cluster_outlasts_those_who_join_it_but_not_its_killed_owner():
    with running_driver() as (driver, family):
        with connected(driver.address) as ray:
            with connected():
                assert ray.cluster_resources()["CPU"] == 3
            assert ray.is_initialized()
        assert not ray.is_initialized()
        assert alive(family) == family
        driver.send_signal(signal.SIGKILL)
        assert not survivors(family)


def test_rays_api_server_is_kept_from_asking_where_it_is():
    Path("server.py").write_text(
        "import sys\n"
        "from unittest import mock\n"
        "from ray._common.usage import usage_lib\n"
        "with mock.patch('requests.get') as get:\n"
        "    usage_lib.get_cluster_config_to_report('none.yaml')\n"
        "print(__name__, sys.argv, get.called)\n"
    )
    for prefix, asks in ([], True), (["-c", cluster.WITHOUT_CLOUD_PROBE], False):
        output = subprocess.check_output([sys.executable, *prefix, "server.py", "-x"], text=True)
        assert output == f"__main__ ['server.py', '-x'] {asks}\n"


def test_an_address_where_nothing_answers_is_refused_at_once():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(ConfigError, match=f"No Ray cluster answers at {address}"), connected(address):
            pass
        with pytest.raises(ConfigError, match="has its own dashboard"), connected(address, dashboard=True):
            pass


@pytest.mark.slow
def test_a_server_that_is_not_ray_is_refused():
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
        with pytest.raises(ConfigError, match="Cannot join a Ray cluster"), connected(address):
            pass


@pytest.mark.parametrize("address", ["", "local", "127.0.0.1", ":1", "127.0.0.1:99999", "ray://127.0.0.1:1"])
def test_a_malformed_address_is_refused(address):
    with pytest.raises(ConfigError, match="HOST:PORT"), connected(address):
        pass


def test_an_instance_that_cannot_start_says_why(monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "never")
    with pytest.raises(LightningRLError, match=r"Ray did not start: .*0 or 1, but got never"), connected():
        pass


def test_what_is_not_installed_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray.dashboard.optional_deps", None)
    with pytest.raises(ConfigError, match=r"ray\[default\]"), connected(dashboard=True):
        pass
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ConfigError, match='pip install "ray'), connected():
        pass
