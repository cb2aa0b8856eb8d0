"""What a workload cannot go below: its environments alone, and its updates' matrix products alone."""

import argparse
import contextlib
import json
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.workloads import SPEED, Workload
from lightning_rl import Algorithm
from lightning_rl.backend import onednn
from lightning_rl.cli.fit import fit
from lightning_rl.config.layers import read_request

PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward"}
SECONDS = 1.0


class Products(TorchDispatchMode):
    """Notes each product with its operands, so that they can be run again with nothing between them."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Any, Any, Any]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if name in PRODUCTS and name.endswith("mm") and onednn.is_quicker(*args[-2:]):  # As when compiled.
            stacks = (part.unsqueeze(0) if part.ndim == 2 else part for part in args[-2:])
            self.calls += [(onednn.product, pair, {}) for pair in zip(*stacks, strict=True)]
        elif name in PRODUCTS:
            self.calls.append((func, args, kwargs or {}))
        return func(*args, **(kwargs or {}))

    @torch.no_grad()
    def replay(self) -> None:
        for func, args, kwargs in self.calls:
            func(*args, **kwargs)


class _Noted(Exception):
    pass


def seconds_each(work: Callable[[], object]) -> float:
    work()
    start, count = time.perf_counter(), 0
    while (spent := time.perf_counter() - start) < SECONDS:
        work()
        count += 1
    return spent / count


def environment_seconds(workload: Workload) -> float:
    """Per step, with random actions that are drawn beforehand."""
    with workload.make_env() as env:
        env.reset(seed=0)
        actions = [env.action_space.sample() for _ in range(100)]

        def play() -> None:
            for action in actions:
                if any(env.step(action)[2:4]):
                    env.reset()

        seconds = seconds_each(play)
    return seconds / len(actions)


def product_seconds(name: str) -> float:
    """Per update, on whichever number of threads is quicker."""
    products, threads, learn = Products(), torch.get_num_threads(), Algorithm.learn

    def note(*args: Any) -> None:
        with products:
            learn(*args)
        raise _Noted

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(Algorithm, "learn", note),
        contextlib.redirect_stdout(sys.stderr),
        contextlib.suppress(_Noted),
    ):
        flags = f"--config speed/{name} --model.compile false --mlflow.enabled false --run_dir"
        fit(read_request([*flags.split(), folder]))
    times = []
    for count in sorted({1, threads}):
        torch.set_num_threads(count)
        times.append(seconds_each(products.replay))
    torch.set_num_threads(threads)
    return min(times)


def updates_per_step(settings: dict[str, Any]) -> float:
    if "n_epochs" in settings:
        return settings["n_epochs"] / settings["batch_size"]
    return settings["gradient_steps"] / settings["train_freq"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=SPEED)
    floors = {
        name: {
            "environments": environment_seconds(SPEED[name]),
            "products": product_seconds(name) * updates_per_step(SPEED[name].settings),
        }
        for name in parser.parse_args().workloads
    }
    print(json.dumps(floors))


if __name__ == "__main__":
    main()
