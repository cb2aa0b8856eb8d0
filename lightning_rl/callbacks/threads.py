"""How many threads torch computes with."""

import os

import torch
from lightning.pytorch import LightningModule, Trainer

from lightning_rl.config.schema import between, check_option
from lightning_rl.core.callback import RunCallback
from lightning_rl.core.run import run_of

# Multiply-adds of one forward pass that a thread needs to be worth waking.
WORK_PER_THREAD = 2_000_000
MAX_THREADS = 8


class Threads(RunCallback):
    """Chooses how many threads torch uses, since using every core makes a small network slower.

    A trainer that lacks this callback gets it automatically.

    Args:
        count: The number of threads. Default: `OMP_NUM_THREADS` if set, else up to 8, by the size of the
            networks.
    """

    def __init__(self, count: int | None = None) -> None:
        check_option("threads", between(1, 1024), count)
        self.count, self.described = count, {"threads": count}
        self._before: int | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self._before = torch.get_num_threads()
        torch.set_num_threads(1)  # So that a seed's initial weights are the same on any number of cores.

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        algorithm = run_of(trainer).algorithm
        weights = sum(param.numel() for param in algorithm.parameters() if param.requires_grad)
        length = (replay.length if (replay := algorithm.needs.replay) else None) or 1
        useful = weights * algorithm.hparams.get("batch_size", 256) * length // WORK_PER_THREAD
        if algorithm.policy.spaces.has_images:  # Convolutions do far more work than their weights suggest.
            useful = MAX_THREADS
        most = self._before or 1
        automatic = most if "OMP_NUM_THREADS" in os.environ else min(useful, MAX_THREADS, most)
        torch.set_num_threads(self.count or max(automatic, 1))

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._before is not None:
            torch.set_num_threads(self._before)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "fit")
