"""How much of the machine this process may use."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

MEMBERSHIP, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def own_cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's control groups and of their ancestors, in either version's layout.

    A SLURM job's limit is on an ancestor. A container sees its own group as the root.
    """
    with contextlib.suppress(OSError):
        for line in MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                group = Path(path.lstrip("/"))
                yield from (CGROUPS / controllers / part for part in (group, *group.parents))


def free_memory() -> float:
    """The bytes that it can still take: the least that the machine, its cgroups and `ulimit -v` leave."""
    free = [float(psutil.virtual_memory().available), *map(_left_in, own_cgroups("memory"))]
    if hasattr(psutil, "RLIMIT_AS"):
        process = psutil.Process()
        if (limit := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
            free.append(limit - process.memory_info().vms)
    return max(min(free), 0)


def _left_in(group: Path) -> float:
    """Cached files are not counted as used, since the kernel drops them before it kills."""
    for limit, used in (
        ("memory.max", ("anon", "shmem")),
        ("memory.limit_in_bytes", ("total_rss", "total_shmem")),
    ):
        with contextlib.suppress(OSError, ValueError):  # The second version writes no limit as "max".
            stats = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
            return int((group / limit).read_text()) - sum(int(stats.get(name, 0)) for name in used)
    return math.inf


def resident_memory() -> int:
    return psutil.Process().memory_info().rss


def usable_cores() -> int:
    """The cores that this process may use, within its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in own_cgroups("cpu"):
        with contextlib.suppress(OSError, ValueError):
            quota, period = (group / "cpu.max").read_text().split()
            cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores
