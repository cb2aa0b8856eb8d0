"""Jobs for Ray's workers, which would take seconds to import a test's module. As a program, it runs one."""

import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

from lightning_rl.studies.ray_pool import RayPool


def converse(ask):
    worker = multiprocessing.Process(target=print, args=("from a worker",))
    worker.start()
    worker.join()
    return [ask(1), ask(2)]


def surroundings(ask):
    return os.getcwd(), dict(os.environ)


def _until_stopped():
    stops = []
    signal.signal(signal.SIGTERM, lambda *_: stops.append(True))
    Path("pid.new").write_text(str(os.getpid()))
    Path("pid.new").rename("pid")
    while not stops:
        time.sleep(0.02)


def save_when_stopped(ask):
    _until_stopped()
    time.sleep(2)  # Longer than Ray waits before it kills.
    Path("saved").touch()


def never_save(ask):
    _until_stopped()
    Path("asked").touch()
    time.sleep(600)


if __name__ == "__main__":
    from tests.support import ray_jobs

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # As in a shell's background.
    with RayPool(1, (), *sys.argv[2:]) as pool:
        pool.start(0, getattr(ray_jobs, sys.argv[1]), Path("log"))
        pool.wait()
