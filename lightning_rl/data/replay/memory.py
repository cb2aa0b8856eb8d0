"""Refusing a replay buffer at the start, instead of being killed hours in when it has filled."""

from pathlib import Path

import psutil
import torch

from lightning_rl.errors import ConfigError

CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def available_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    available = psutil.virtual_memory().available
    for path in map(Path, CONTAINER_LIMITS):
        if path.is_file() and (limit := path.read_text().strip()).isdigit():
            available = min(available, int(limit) - psutil.Process().memory_info().rss)
    return available


def check_fits(steps: int, bytes_per_step: int, device: torch.device) -> None:
    needed, available = steps * bytes_per_step, available_bytes(device)
    if needed > available:
        raise ConfigError(
            f"A replay buffer of {steps:,} steps needs {needed / 2**30:,.1f} GiB, and "
            f"{available / 2**30:,.1f} GiB is free. "
            f"Set --data.buffer_size below {available // bytes_per_step:,}."
        )
