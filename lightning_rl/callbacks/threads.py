"""How many threads torch computes with."""

import os
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer

from lightning_rl.errors import between

# Multiply-adds of one forward pass that a thread needs to be worth waking.
WORK_PER_THREAD = 2_000_000
MAX_THREADS = 8


class Threads(Callback):
    """Chooses how many threads torch uses, since all cores make a small network slower. Added if missing.

    Args:
        count: Default: `OMP_NUM_THREADS` if set, else as many as the networks' size can keep busy.
    """

    def __init__(self, count: int | None = None) -> None:
        between(1, 1024, "", threads=count)
        self.count = count
        self._before: int | None = None

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        self._before = torch.get_num_threads()
        torch.set_num_threads(1)  # So that a seed's initial weights are the same on any number of cores.

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        assert self._before is not None
        weights = sum(param.numel() for param in pl_module.parameters() if param.requires_grad)
        length = getattr(pl_module.needs.replay, "length", None) or 1
        useful = weights * pl_module.hparams.get("batch_size", 256) * length // WORK_PER_THREAD
        if pl_module.policy.spaces.has_images:  # Convolutions do far more work than their weights suggest.
            useful = MAX_THREADS
        automatic = (
            self._before if "OMP_NUM_THREADS" in os.environ else min(useful, MAX_THREADS, self._before)
        )
        torch.set_num_threads(self.count or max(automatic, 1))

    def teardown(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        if self._before is not None:
            torch.set_num_threads(self._before)

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "fit")
