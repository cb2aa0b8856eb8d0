"""Every task's score over time, as a table and a heat map."""

import csv
import io
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from lightning_rl.runs.folder import write_text
from lightning_rl.runs.pictures import save_figure


def write_matrix(
    folder: Path, names: Sequence[str], scores: Mapping[int, Sequence[float]], starts: Sequence[int]
) -> None:
    """`scores` has a row per evaluated step. `starts` are the steps at which tasks began to be trained."""
    from matplotlib.figure import Figure
    from matplotlib.patches import Rectangle
    from matplotlib.ticker import EngFormatter

    steps = sorted(scores)
    csv.writer(table := io.StringIO()).writerows(
        [["step", *names], *([step, *scores[step]] for step in steps)]
    )
    write_text(folder / "scores.csv", table.getvalue())

    figure = Figure(figsize=(8, 1.2 + 0.45 * len(names)), layout="constrained")
    axes = figure.subplots()
    # A score colours the stretch that led up to it.
    edges = [-steps[-1] / 50, *steps]
    mesh = axes.pcolormesh(
        edges, np.arange(len(names) + 1) - 0.5, np.array([scores[step] for step in steps]).T
    )
    for task, (start, end) in enumerate(zip(starts, [*starts[1:], steps[-1]], strict=True)):
        axes.add_patch(
            Rectangle((start, task - 0.5), end - start, 1, fill=False, edgecolor="red", linewidth=2)
        )
    axes.set_yticks(range(len(names)), names)
    axes.invert_yaxis()
    axes.set_xlabel("environment steps (outlined: in training)")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    figure.colorbar(mesh, label="evaluation return")
    save_figure(figure, folder / "scores.png", 100)
