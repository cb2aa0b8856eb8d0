"""Checking that learner ranks on several machines see one run folder."""

from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_rl.core.run import run_of
from lightning_rl.errors import ConfigError, notices
from lightning_rl.runs.checkpoint_io import read_checkpoint
from lightning_rl.runs.folder import RunFolder


class SharedFolder(Callback):
    """Each rank resumes from the checkpoint that it finds, and only rank 0 writes one."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        folder, ranks = RunFolder(trainer.default_root_dir), run_of(trainer).clock.ranks
        step = read_checkpoint(folder.last)["step"] if folder.last.exists() else None
        steps, found = zip(*ranks.gather((step, folder.claim.exists())), strict=True)
        advice = "Put --run_dir on a file system that all machines share."
        if len(set(steps)) > 1:
            other = next(rank for rank, seen in enumerate(steps) if seen != steps[0])
            raise ConfigError(f"Learner ranks 0 and {other} do not see the same {folder.last}. {advice}")
        if step is None and not all(found) and ranks.rank == 0:
            notices.warning(f"Not every rank sees {folder.path}, so they could not resume from it. {advice}")
