"""Learning curves, with a line for each seed: with five, a band would hide more than it shows."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from lightning_rl.runs.folder import RunFolder
from lightning_rl.runs.journal import read_curve

COLUMNS = 3


class Line(NamedTuple):
    points: Sequence[tuple[int, float]]
    #: A dot marks where it was solved.
    solved: bool = False


class Panel(NamedTuple):
    #: Each variant's seeds.
    lines: Mapping[str, Sequence[Line]]
    #: Matplotlib's properties of the axes, such as `title`.
    axes: Mapping[str, Any]
    #: The name and height of a dashed line.
    level: tuple[str, float] | None = None


def read(runs: Mapping[str, Sequence[RunFolder]], metric: str = "eval/return") -> dict[str, list[Line]]:
    def line(run: RunFolder) -> Line:
        return Line(read_curve(run.metrics, metric), run.read_summary().get("status") == "solved")

    return {name: list(map(line, seeds)) for name, seeds in runs.items()}


def draw(panels: Sequence[Panel], path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    columns = min(COLUMNS, len(panels))
    rows = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(max(4 * columns, 6), 3.2 * rows), layout="constrained")
    for index, panel in enumerate(panels):
        axes: Any = figure.add_subplot(rows, columns, index + 1)
        for color, (name, lines) in enumerate(panel.lines.items()):
            for place, line in enumerate(lines):
                style = {"marker": "o" * line.solved, "markevery": [-1], "label": None if place else name}
                axes.plot(*zip(*line.points, strict=True), color=f"C{color}", alpha=0.7, lw=1, **style)
        if panel.level:
            axes.axhline(panel.level[1], color="black", linestyle="--", lw=1, label=panel.level[0])
        axes.set(**{"xlabel": "Environment steps", "ylabel": "Evaluation return", **panel.axes})
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, fontsize="small")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)
