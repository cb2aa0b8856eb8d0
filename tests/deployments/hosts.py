"""Network namespaces that stand for machines. Nothing in them has a route to anywhere else."""

import contextlib
import os
import shutil
import signal
import subprocess
import uuid
from functools import partial

import pytest

from tests.support.sweeps import wait_for

#: Asking a server or a scheduler costs more than looking at a file.
await_true = partial(wait_for, seconds=240, pause=0.2)


class Host:
    """Has only loopback until it is plugged in. Leaving it ends all that runs there."""

    def __init__(self):
        self.name = f"lightning-rl-{uuid.uuid4().hex[:8]}"

    def __enter__(self):
        if (
            not shutil.which("ip")
            or subprocess.run(["ip", "netns", "add", self.name], check=False).returncode
        ):
            pytest.skip("Network namespaces need root and iproute2.")
        self.ip("link set lo up")
        return self

    def __exit__(self, *error):
        while pids := subprocess.check_output(["ip", "netns", "pids", self.name]).split():
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(int(pid), signal.SIGKILL)
        subprocess.run(["ip", "netns", "delete", self.name], check=True)

    def ip(self, line):
        subprocess.run(["ip", "-n", self.name, *line.split()], check=True)

    def start(self, *line, **options):
        return subprocess.Popen(["ip", "netns", "exec", self.name, *map(str, line)], text=True, **options)

    def run(self, *line, **options):
        process = self.start(*line, stdout=subprocess.PIPE, **options)
        printed, _ = process.communicate(timeout=300)
        assert process.returncode == 0, printed
        return printed.strip()
