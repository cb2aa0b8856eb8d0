"""Pictures of a VAE's examples, reconstructions and samples."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_rl.core.algorithm import Algorithm
from lightning_rl.features.vae.networks import VAEDecoder, VAEEncoder
from lightning_rl.runs.folder import replacing
from lightning_rl.runs.pictures import drawing, save_figure

#: The examples that a picture shows.
COLUMNS = 12
ROWS = ("data", "reconstruction", "sample")
TILE_SIDE, BORDER = 64, 2


@torch.no_grad()
def draw_gallery(encoder: VAEEncoder, decoder: VAEDecoder, x: Tensor, algorithm: Algorithm) -> None:
    """Save some examples, their reconstructions, and samples from fixed draws, as an artifact."""
    x = x[:: max(len(x) // COLUMNS, 1)][:COLUMNS]
    prior = torch.randn(len(x), encoder.latents, generator=torch.Generator().manual_seed(0))
    rows = torch.stack([x, decoder.mean(encoder(x).mean), decoder.mean(prior.to(x.device))])
    with drawing(algorithm, "vae", "the VAE's picture") as folder:
        save_gallery(rows.cpu().numpy(), folder / f"step_{algorithm.clock.step:09d}.png")


def save_gallery(rows: np.ndarray, path: Path) -> None:
    """Write [3, example, ...] as a PNG: images in rows of tiles, or vectors as lines."""
    from PIL import Image

    if rows.ndim == 3:
        save_figure(_plot(rows), path, 80)
    else:
        with replacing(path) as file:
            Image.fromarray(_tile(rows)).save(file, "png")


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
