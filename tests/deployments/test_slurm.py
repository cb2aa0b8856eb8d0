"""`examples/slurm.sh` on a real SLURM of one node."""

import os
import shutil
import socket
import sys
from pathlib import Path

import pytest

from lightning_rl.runs.folder import RunFolder
from lightning_rl.runs.journal import read_entries
from tests.deployments.hosts import Host, await_true
from tests.support.helpers import ROOT, same_weights
from tests.support.user_code import points

pytestmark = pytest.mark.slow
SETTINGS = """\
ClusterName=test
SlurmctldHost={node}(127.0.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=5
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
SlurmctldLogFile={home}/slurmctld.log
SlurmdLogFile={home}/slurmd.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=2,batch_sched_delay=0
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName={node} NodeAddr=127.0.0.1 CPUs=2
PartitionName=usual Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2
"""
OPTIONS = "--model PPO --model.epochs 1 --data.env CartPole-v1 --data.num_envs 1 --data.rollout_steps 64"
OPTIONS += " --steps 8192 --log.every 128 --eval.every 0 --mlflow.enabled false"
#: These steps wait, so that the run lasts until it is pre-empted.
SLOW = "--data.wrappers [benchmarks.scaling.Slow]"


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    """Runs a command on the node. Its daemons listen on every address, so they get their own network."""
    if not shutil.which("slurmctld"):
        pytest.skip("SLURM is not installed.")
    (home := tmp_path / "slurm").mkdir()
    (home / "slurm.conf").write_text(SETTINGS.format(home=home, node=socket.gethostname().partition(".")[0]))
    (home / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # Unused, but detecting one would fail.
    (home / "spool").mkdir()
    monkeypatch.setenv("SLURM_CONF", str(home / "slurm.conf"))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    shutil.copy(ROOT / "run.py", ".")
    with Host() as node:
        node.ip("address add 10.77.0.1/32 dev lo")  # With none but 127.0.0.1, SLURM resolves no address.
        node.run("slurmctld")
        node.run("slurmd")
        await_true(lambda: node.run("sinfo", "-h", "-o", "%t") == "idle", seconds=60)
        yield node.run


def test_a_job_that_is_preempted_twice_and_runs_out_of_time_ends_as_an_undisturbed_one(slurm):
    def submit():
        job = slurm("sbatch", "--parsable", ROOT / "examples/slurm.sh", *f"{OPTIONS} {SLOW}".split())
        return job, RunFolder(f"runs/job-{job}")

    def step():
        assert slurm("squeue", "-h", "-j", job), Path(f"slurm-{job}.out").read_text()
        return max((entry["step"] for entry, _ in read_entries(folder.metrics)), default=0)

    job, folder = submit()
    for further in (1024, 3072):
        await_true(lambda further=further: step() >= further)
        slurm("sbatch", "--wait", "--partition", "urgent", "--ntasks", 2, "--wrap", "true")
        summary = folder.read_summary()
        assert summary.get("status") == "interrupted", Path(f"slurm-{job}.out").read_text()
        assert further <= summary["step"] < 8192
    await_true(lambda: step() >= 5120)
    slurm("scancel", "--signal", "USR1", job)  # As SLURM does when the job's time is nearly up.
    other, undisturbed = submit()
    await_true(lambda: not slurm("squeue", "-h"), seconds=400)
    for number, restarts in ((job, 3), (other, 0)):
        assert {"JobState=COMPLETED", f"Restarts={restarts}"} <= set(
            slurm("scontrol", "show", "job", number).split()
        )
    assert folder.read_summary()["step"] == 8192 and "Traceback" not in Path(f"slurm-{job}.out").read_text()
    assert same_weights(folder, undisturbed) and points(folder) == points(undisturbed)
