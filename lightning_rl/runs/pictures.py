"""Saving the pictures that a run draws."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from lightning_rl.core.algorithm import Algorithm
from lightning_rl.errors import ConfigError, notices
from lightning_rl.runs.folder import RunFolder, replacing
from lightning_rl.runs.loggers import SHOWING, show

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@contextmanager
def drawing(algorithm: Algorithm, place: str, what: str) -> Iterator[Path]:
    """A folder among the run's artifacts. The loggers are shown the pictures that are saved there."""
    trainer = algorithm.trainer
    root = RunFolder(trainer.default_root_dir).artifacts
    loggers = [logger for logger in trainer.loggers if isinstance(logger, SHOWING) and trainer.is_global_zero]

    def pictures() -> set[tuple[Path, int]]:
        found = (root / place).rglob("*") if loggers else ()
        return {(path, path.stat().st_mtime_ns) for path in found if path.suffix in (".png", ".gif")}

    try:
        before = pictures()
        yield root / place
        for (path, _), logger in itertools.product(sorted(pictures() - before), loggers):
            show(logger, path, root, algorithm.clock.step)
    except (OSError, ConfigError) as error:  # It costs a notice, and not the run.
        notices.warning(f"Cannot save {what}: {error}")


def save_figure(figure: "Figure", path: Path, dpi: int) -> None:
    with replacing(path) as file:
        figure.savefig(file, format="png", dpi=dpi)
