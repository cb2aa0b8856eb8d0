"""Two machines on a bridge, of which the second cannot see the first's working folder."""

import contextlib
import secrets
import subprocess
import sys

import pytest
import torch

from lightning_rl.runs.folder import RunFolder
from lightning_rl.runs.journal import read_entries
from tests.deployments.hosts import Host, await_true
from tests.support.helpers import ROOT
from tests.support.ranks import assert_equal_weights

pytestmark = pytest.mark.slow
ADDRESSES = ("10.77.0.1", "10.77.0.2")
LINE = "--model PPO --model.epochs 1 --data.env my_env.py:make --data.num_envs 2 --data.rollout_steps 64"
LINE += " --eval.every 0 --log.every 128 --model.compile false --mlflow.enabled false"
USERS_CODE = """
import time
import gymnasium as gym, lightning, torch

class Waiting(gym.Wrapper):
    def step(self, action):
        time.sleep(0.005)
        return super().step(action)

def make():
    return Waiting(gym.make("CartPole-v1"))

class KeepWeights(lightning.Callback):
    def on_train_end(self, trainer, model):
        torch.save({name: x.detach() for name, x in model.named_parameters()}, "weights.pt")
"""
#: `ray start` without the API server, which would ask cloud metadata addresses where it is.
RAY = """
from ray._private.node import Node
from ray.scripts.scripts import main
assert Node.start_api_server and Node.start_monitor
Node.start_api_server = Node.start_monitor = lambda *args, **kwargs: None
main()
"""


class Machine:
    def __init__(self, host, folder, hidden):
        self.host, self.folder, self._hidden = host, folder, hidden
        folder.mkdir()

    def start(self, *line):
        hide = 'mount -t tmpfs none "$0" && exec "$@"'  # `ip netns exec` keeps mounts to itself.
        with (self.folder / "output.txt").open("a") as log:
            options = {"cwd": self.folder, "stdout": log, "stderr": subprocess.STDOUT}
            return self.host.start("sh", "-c", hide, self._hidden, sys.executable, *line, **options)

    @property
    def output(self):
        return (self.folder / "output.txt").read_text()

    def await_step(self, process, run, step):
        def reached():
            assert process.poll() is None, self.output
            return any(x["step"] >= step for x, _ in read_entries(RunFolder(self.folder / run).metrics))

        await_true(reached)


@pytest.fixture
def network(tmp_path, monkeypatch):
    """The two machines, and a function that pulls the second's cable."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "eth0")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    with contextlib.ExitStack() as stack:
        switch, *hosts = (stack.enter_context(Host()) for _ in range(3))
        switch.ip("link add bridge0 up type bridge")
        for number, (host, address) in enumerate(zip(hosts, ADDRESSES, strict=True)):
            switch.ip(f"link add port{number} up master bridge0 type veth peer name eth0 netns {host.name}")
            host.ip(f"address add {address}/24 dev eth0")
            host.ip("link set eth0 up")
        a, b = tmp_path / "a", tmp_path / "b"
        yield Machine(hosts[0], a, b), Machine(hosts[1], b, a), lambda: switch.ip("link set port1 nomaster")


def test_learners_keep_equal_weights_and_fail_clearly_when_they_cannot_go_on(network):
    *machines, pull_cable = network
    first = machines[0]
    for machine in machines:
        (machine.folder / "my_env.py").write_text(USERS_CODE)

    def start(options):
        launch = f"-m torch.distributed.run --nnodes 2 --master-addr {ADDRESSES[0]} --node-rank"
        line = f"{LINE} --trainer.num_nodes 2 --trainer.callbacks+ my_env.KeepWeights {options}"
        return [x.start(*launch.split(), n, ROOT / "run.py", *line.split()) for n, x in enumerate(machines)]

    assert [x.wait(300) for x in start("--steps 1024 --run_dir run")] == [0, 0], first.output
    assert RunFolder(first.folder / "run").read_summary()["updates"] > 0
    assert_equal_weights(*(torch.load(x.folder / "weights.pt") for x in machines))
    assert "could not resume" in first.output

    assert all(x.wait(300) for x in start("--steps 2048 --run_dir run"))
    assert all("do not see the same" in x.output for x in machines)

    ranks = start("--steps 1e6 --run_dir cut")
    first.await_step(ranks[0], "cut", 512)
    pull_cable()
    assert all(x.wait(150) for x in ranks)
    assert all("Error: Another learner rank has died or stopped answering." in x.output for x in machines)
    assert RunFolder(first.folder / "cut").last.exists()


def test_ray_runners_get_the_users_code_and_a_cut_link_ends_in_a_save(network, tmp_path_factory):
    first, second, pull_cable = network
    (first.folder / "my_env.py").write_text(USERS_CODE)
    common = ["--resources", '{"TPU": 0}', "--object-store-memory", 2**27, "--disable-usage-stats"]
    head = f"--head --num-cpus 0 --node-ip-address {ADDRESSES[0]} --temp-dir {tmp_path_factory.mktemp('r')}"
    worker = f"--address {ADDRESSES[0]}:6379 --num-cpus 1 --node-ip-address {ADDRESSES[1]}"
    for machine, own in ((first, head), (second, worker)):
        assert machine.start("-c", RAY, "start", *common, *own.split()).wait(120) == 0, machine.output

    line = f"{LINE} --steps 1e6 --run_dir run --runners.count 1 --runners.engine ray --runners.timeout 10"
    line += f" --runners.restarts 0 --runners.ray_address {ADDRESSES[0]}:6379"
    learner = first.start(ROOT / "run.py", *line.split())
    first.await_step(learner, "run", 512)
    pull_cable()
    assert learner.wait(150) == 1
    assert "Error: Runner 0 " in first.output and "--runners.restarts" in first.output
    assert torch.load(RunFolder(first.folder / "run").last)["step"] >= 512
