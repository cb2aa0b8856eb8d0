"""A grid of learning curves."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks.workloads import ZOO
from lightning_rl.runs.journal import read_curve

COLUMNS = 3


def draw(run_dirs: Mapping[str, Sequence[Path]], path: Path) -> None:
    """One panel for each Zoo preset and one line for each seed: with five, a band would hide more."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    columns = min(COLUMNS, len(run_dirs))
    rows = math.ceil(len(run_dirs) / columns)
    figure = Figure(figsize=(4 * columns, 2.8 * rows + 0.3), layout="constrained")
    for index, (preset, folders) in enumerate(run_dirs.items()):
        axes = figure.add_subplot(rows, columns, index + 1)
        for folder in folders:
            curve = read_curve(folder / "metrics.jsonl", "eval/return")
            axes.plot(*zip(*curve, strict=True), color="tab:blue", alpha=0.6, linewidth=1.2)
        axes.axhline(ZOO[preset].score, color="black", linestyle="--", linewidth=1, label="RL Zoo")
        axes.set_title(preset, fontsize=11)
        axes.set_xlim(left=0)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.2)
    figure.axes[0].legend(loc="lower right", frameon=False)
    figure.supxlabel("Environment steps")
    figure.supylabel("Evaluation return")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
