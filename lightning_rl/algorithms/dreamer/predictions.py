"""Pictures of open-loop predictions."""

import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from lightning_rl.evaluation.video import Video
from lightning_rl.functional.two_hot import symexp
from lightning_rl.runs.pictures import save_figure

SEQUENCES, ELEMENTS = 4, 8
FPS, TILE_SIDE, BORDER = 4, 96, 3
#: The frame around a step that the model saw, imagined, or could not know.
SEEN, IMAGINED, UNKNOWN = (0, 160, 0), (220, 0, 0), (128, 128, 128)


def draw_predictions(
    truth: dict[str, Tensor], model: dict[str, Tensor], known: Tensor, folder: Path, step: int
) -> None:
    """A video of each image and a plot of each vector, from [time, batch, ...] in the decoder's units.

    `known` covers the imagined steps, and is false from where a new episode begins.
    """
    chosen = known.sum(0).argsort(descending=True, stable=True)[:SEQUENCES]
    for name in truth:
        parts = [part[:, chosen].cpu() for part in (truth[name], model[name], known)]
        path = folder / f"{name}_step_{step:09d}"
        if truth[name].dim() == 3:
            _plot(parts[0], parts[1], parts[2], path.with_suffix(".png"))
        else:
            video = Video(path.with_suffix(".gif"), FPS)
            for frame in film(*parts):
                video.add(frame.copy)
            video.write()


def film(truth: Tensor, model: Tensor, known: Tensor) -> np.ndarray:
    """RGB frames with a column per sequence, and rows of truth, model and error, where grey is none."""
    model = model.clamp(0, 1)
    tiles = torch.stack([truth, model, (model - truth + 1) / 2], 1)
    if tiles.shape[3] != 3:
        tiles = tiles.mean(3, keepdim=True).expand(-1, -1, -1, 3, -1, -1)
    zoom = math.ceil(TILE_SIDE / max(tiles.shape[-2:]))
    pixels = (255 * tiles).round().byte().movedim(3, -1).numpy().repeat(zoom, 3).repeat(zoom, 4)
    steps, rows, columns, height, width, _ = pixels.shape
    framed = np.empty((steps, rows, columns, height + 2 * BORDER, width + 2 * BORDER, 3), np.uint8)
    framed[:] = SEEN
    framed[steps - len(known) :] = np.where(known.numpy()[:, None, :, None, None, None], IMAGINED, UNKNOWN)
    framed[..., BORDER:-BORDER, BORDER:-BORDER, :] = pixels
    return framed.swapaxes(2, 3).reshape(steps, rows * framed.shape[3], -1, 3)


def _plot(truth: Tensor, model: Tensor, known: Tensor, path: Path) -> None:
    """A column per sequence, and a row for each of the first elements."""
    from matplotlib.figure import Figure

    truth, model = symexp(truth[..., :ELEMENTS]), symexp(model[..., :ELEMENTS])
    steps, columns, rows = truth.shape
    seen, height = steps - len(known), 1.3 * rows + 0.9
    figure = Figure(figsize=(2.6 * columns + 0.8, height))
    margins = {"top": 1 - 0.4 / height, "bottom": 0.5 / height, "right": 0.98}
    grid = figure.subplots(rows, columns, sharex=True, sharey="row", squeeze=False, gridspec_kw=margins)
    for (row, column), axes in np.ndenumerate(grid):
        end = seen + int(known[:, column].sum())
        real, guess = truth[:end, column, row], model[:end, column, row]
        axes.axvspan(seen - 0.5, steps - 1, color="0.93", label="imagined")
        axes.plot(real, color="black", label="truth")
        axes.plot(guess, color="tab:blue", label="model")
        axes.plot(guess - real, color="tab:red", linestyle=":", label="error")
        axes.set_ylabel("" if column else f"[{row}]")
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="upper center", ncols=4, frameon=False)
    figure.supxlabel("Step", fontsize=10)
    save_figure(figure, path, 80)
