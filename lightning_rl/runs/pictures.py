"""Pictures of what an autoencoder makes of its examples."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from lightning_rl.errors import notices
from lightning_rl.runs.folder import replacing

#: The examples that a picture shows.
COLUMNS = 12
ROWS = ("data", "reconstruction", "sample")
TILE_SIDE, BORDER = 64, 2


def save_gallery(rows: np.ndarray, path: Path) -> None:
    """Write [3, example, ...] as a PNG: images in rows of tiles, or vectors as lines."""
    try:
        with replacing(path) as file:
            if rows.ndim == 3:
                _plot(rows).savefig(file, format="png", dpi=80)
            else:
                from PIL import Image

                Image.fromarray(_tile(rows)).save(file, "png")
    except OSError as error:  # A picture should not cost the run.
        notices.warning(f"Cannot write {path}: {error.strerror}.")


def _tile(images: np.ndarray) -> np.ndarray:
    if images.shape[2] != 3:
        images = images.mean(2, keepdims=True).repeat(3, 2)
    zoom = math.ceil(TILE_SIDE / max(images.shape[-2:]))
    pixels = (255 * images.clip(0, 1)).round().astype(np.uint8).repeat(zoom, 3).repeat(zoom, 4)
    framed = np.pad(pixels, [(0, 0)] * 3 + [(BORDER, BORDER)] * 2, constant_values=255)
    rows, _, _, height, _ = framed.shape
    return framed.transpose(0, 3, 1, 4, 2).reshape(rows * height, -1, 3)


def _plot(vectors: np.ndarray) -> Any:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3), layout="constrained")
    for axes, lines, title in zip(figure.subplots(1, 3, sharey=True), vectors, ROWS, strict=True):
        axes.plot(lines.T, ".-", linewidth=1)
        axes.set(title=title, xlabel="Element")
    return figure
