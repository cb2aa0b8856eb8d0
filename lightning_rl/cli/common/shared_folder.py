"""Checking that learner ranks on several machines see one run folder."""

import zipfile
from pathlib import Path

from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_rl.core.run import run_of
from lightning_rl.errors import ConfigError, notices
from lightning_rl.runs.folder import RunFolder


def _checksums(checkpoint: Path) -> tuple[int, ...]:
    """Those that its archive lists, so nothing large is read."""
    with zipfile.ZipFile(checkpoint) as archive:
        return tuple(member.CRC for member in archive.infolist())


class SharedFolder(Callback):
    """Each rank resumes from the checkpoint that it finds, and only rank 0 writes one."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        folder, ranks = RunFolder(trainer.default_root_dir), run_of(trainer).clock.ranks
        content = _checksums(folder.last) if folder.last.exists() else None
        contents, found = zip(*ranks.gather((content, folder.claim.exists())), strict=True)
        advice = "Put --run_dir on a file system that all machines share."
        if len(set(contents)) > 1:
            other = next(rank for rank, seen in enumerate(contents) if seen != contents[0])
            raise ConfigError(f"Learner ranks 0 and {other} do not see the same {folder.last}. {advice}")
        if content is None and not all(found) and ranks.rank == 0:
            notices.warning(f"Not every rank sees {folder.path}, so they could not resume from it. {advice}")
