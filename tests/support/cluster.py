"""Shared by the tests of Ray."""

import contextlib
import ipaddress
import time

import psutil


def alive(processes):
    def lives(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return list(filter(lives, processes))


def survivors(processes, seconds=60):
    """Those that do not end by themselves."""
    deadline = time.monotonic() + seconds
    while (processes := alive(processes)) and time.monotonic() < deadline:
        time.sleep(0.05)
    for process in processes:
        process.kill()
    return processes


def only_loopback(processes):
    sockets = [found for process in processes for found in process.net_connections()]
    assert sum(found.status == psutil.CONN_LISTEN for found in sockets) >= 4  # Else we missed Ray's.
    hosts = {end.ip.removeprefix("::ffff:") for found in sockets for end in (found.laddr, found.raddr) if end}
    return all(ipaddress.ip_address(host).is_loopback for host in hosts)
