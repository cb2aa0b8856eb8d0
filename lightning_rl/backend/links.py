"""Noticing that the network between learner ranks is down."""

import os
import socket
import sys

import psutil
from torch import distributed as dist

from lightning_rl.backend.ranks import Ranks

SILENCE_SECONDS = 60


def watch_links(ranks: Ranks) -> None:
    """Have the kernel break a connection to another rank once that rank's machine has long been silent.

    torch's own timeout is half an hour, since it cannot tell a rank that is busy from one that is cut off.
    A busy rank's kernel still answers these probes, and Gloo still reads. All ranks must call this together.
    """
    wanted = sys.platform == "linux" and dist.get_backend() == "gloo"
    own = psutil.Process().net_connections("tcp") if wanted else []
    ends = {end for ends in ranks.gather([tuple(link.laddr) for link in own]) for end in ends}
    for link in own:
        if sys.platform == "linux" and tuple(link.raddr) in ends:
            blocking = os.get_blocking(link.fd)
            with socket.socket(fileno=os.dup(link.fd)) as shared:
                shared.setblocking(blocking)  # Under a default timeout, wrapping it has changed that.
                shared.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
                    shared.setsockopt(socket.IPPROTO_TCP, option, SILENCE_SECONDS // 6)
                shared.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * SILENCE_SECONDS)
