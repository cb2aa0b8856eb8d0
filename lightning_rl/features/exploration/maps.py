"""A grid over positions, and pictures on it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from lightning_rl.runs.pictures import save_figure

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Visits = Mapping[tuple[int, ...], int]
#: A heat map of more cells along a side joins them.
MAX_SIDE = 512


@dataclass(frozen=True)
class Chart:
    cell: np.ndarray
    #: The low corner of cell (0, 0).
    origin: np.ndarray
    #: Which cells can be visited, as [x, y]; None if the world has no known bounds.
    free: np.ndarray | None
    #: Whether y runs down the screen.
    downward: bool = False

    def cells(self, positions: np.ndarray) -> list[tuple[int, ...]]:
        """A position out of bounds counts for the nearest cell."""
        cells = np.floor((positions - self.origin) / self.cell)
        if self.free is not None:
            cells = cells.clip(0, np.subtract(self.free.shape, 1))
        return list(map(tuple, cells.astype(np.int64).tolist()))

    def share(self, visits: Visits) -> float:
        assert self.free is not None
        unexpected = sum(not self.free[cell] for cell in visits)
        return len(visits) / (int(self.free.sum()) + unexpected)

    def _extent(self, low: Any, high: Any) -> tuple[float, float, float, float]:
        return tuple((self.origin + np.array([low, high]) * self.cell).T.ravel().tolist())

    def walls(self, axes: "Axes") -> None:
        if self.free is not None:
            extent = self._extent([0, 0], self.free.shape)
            shade = np.where(self.free, 1.0, 0.6).T
            axes.imshow(shade, "gray", vmin=0, vmax=1, origin="lower", extent=extent, aspect="auto")
            axes.set(xlim=extent[:2], ylim=extent[:1:-1] if self.downward else extent[2:])

    def heat_map(self, axes: "Axes", visits: Visits, most: float | None = None) -> Any:
        from matplotlib.colors import LogNorm

        cells = np.array(list(visits))
        low, high = cells.min(0), cells.max(0) + 1
        bins, ranges = np.minimum(high - low, MAX_SIDE), list(zip(low, high, strict=True))
        counts, _ = np.histogramdd(cells, bins, ranges, weights=list(visits.values()))
        self.walls(axes)
        scale = LogNorm(1, most or max(counts.max(), 10))
        image = axes.imshow(
            counts.T, "viridis", scale, aspect="auto", origin="lower", extent=self._extent(low, high)
        )
        if most is None:
            axes.figure.colorbar(image, label="Steps")
        return image

    def paths(self, axes: "Axes", paths: Sequence[np.ndarray]) -> None:
        self.walls(axes)
        for index, path in enumerate(paths):
            # Each a little aside, or on a grid they would hide one another.
            aside = path + self.cell * 0.1 * (index - len(paths) // 2)
            axes.plot(*aside.T, "-o", markevery=[-1] if len(path) else None, linewidth=1.2, alpha=0.8)

    def graph(
        self, axes: "Axes", positions: Sequence[Sequence[float]], edges: Iterable[tuple[int, int]]
    ) -> None:
        self.walls(axes)
        nodes = np.reshape(positions, (-1, 2))
        for edge in edges:
            axes.plot(*nodes[list(edge)].T, "C0", linewidth=0.8)
        axes.plot(*nodes.T, "C1o", markersize=4)

    def save(self, path: Path, draw: Callable[..., Any], *args: Any) -> None:
        from matplotlib.figure import Figure

        figure = Figure(figsize=(5, 4.4), layout="constrained")
        draw(axes := figure.add_subplot(), *args)
        axes.set(xlabel="x", ylabel="y")
        save_figure(figure, path, 90)
