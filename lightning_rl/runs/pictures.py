"""Saving the pictures that a run draws."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from lightning_rl.errors import ConfigError, notices
from lightning_rl.runs.folder import replacing

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@contextmanager
def dispensable(what: str) -> Iterator[None]:
    """A picture that cannot be written costs a notice, and not the run."""
    try:
        yield
    except (OSError, ConfigError) as error:
        notices.warning(f"Cannot save {what}: {error}")


def save_figure(figure: "Figure", path: Path, dpi: int) -> None:
    with replacing(path) as file:
        figure.savefig(file, format="png", dpi=dpi)
