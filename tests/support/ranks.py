"""Shared by the tests of ranks."""

import os
from pathlib import Path

import torch

from tests.support import processes


def on_two_ranks(function, *args, nodes=1):
    """Call `function(trainer_options, *args)` in two processes, as torchrun would, and return the results."""
    store = Path(f"store{len(list(Path().glob('store*')))}").resolve()
    store.touch()
    ranks = [processes.start(_as_rank, rank, nodes, store, function, args) for rank in range(2)]
    for process in ranks:
        process.join(processes.PATIENCE)
        process.kill()
    store.touch()
    assert [process.exitcode for process in ranks] == [0, 0]
    return [torch.load(f"result{rank}", weights_only=False) for rank in range(2)]


def _as_rank(rank, nodes, store, function, args):
    place = {"NODE_RANK": rank, "LOCAL_RANK": 0} if nodes == 2 else {"LOCAL_RANK": rank}
    os.environ |= {name: str(value) for name, value in place.items()} | {"GLOO_SOCKET_IFNAME": "lo"}
    # Through a file, since Lightning's own meeting point listens on every address.
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    torch.save(function({"devices": 2 // nodes, "num_nodes": nodes}, *args), f"result{rank}")


def learned(model):
    return {name: value for name, value in model.state_dict().items() if "_extra_state" not in name}


def assert_equal_weights(a, b):
    assert a.keys() == b.keys() and [name for name in a if not torch.equal(a[name], b[name])] == []
