"""How much of its world an agent has seen."""

import math
from collections import Counter
from contextlib import closing
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np
from lightning.pytorch import LightningModule, Trainer

from lightning_rl.config.schema import Count, Positive, Whole
from lightning_rl.core.algorithm import Algorithm
from lightning_rl.core.batches import Round
from lightning_rl.core.bonus import Bonus
from lightning_rl.core.callback import RunCallback
from lightning_rl.core.clock import Cadence
from lightning_rl.core.randomness import own_randomness
from lightning_rl.core.run import Run, run_of
from lightning_rl.data.online import collecting
from lightning_rl.envs.positions import floor_plan, overlay
from lightning_rl.errors import ConfigError, notices
from lightning_rl.features.exploration.maps import Chart
from lightning_rl.functional.tensors import to_arrays, to_tensors
from lightning_rl.runs.pictures import drawing

PATHS = 5
#: Bounds what is kept of an episode that never ends.
MAX_PATH = 10_000
MAX_CELLS = 10**7


class Coverage(RunCallback):
    """Counts how often training visits each cell of a grid, from MiniGrid's position or `info["position"]`.

    Args:
        every: The number of steps between logged points. Default: a fiftieth of the budget.
        pictures: The number of times in a run that a heat map, the latest paths and any graph of landmarks
            are drawn.
        cell: A cell's width and height, or one number for both.
        bounds: The area of the grid, as `[[x_min, x_max], [y_min, y_max]]`. The fraction of cells visited
            needs it, and a position outside counts for the nearest cell. Default: MiniGrid's own, else
            unbounded.
    """

    fixed_options = frozenset({"enabled", "cell", "bounds"})

    def __init__(
        self,
        every: Count | None = None,
        pictures: Whole = 4,
        cell: Positive | list[Positive] = 1.0,
        bounds: list[list[float]] | None = None,
    ) -> None:
        self.take_options(Coverage, "coverage", locals())
        if np.shape(cell) not in ((), (2,)):
            raise ConfigError(f"--coverage.cell must be one number or two, but is {cell}.")
        self.cadence, self.pictures = Cadence(every), pictures
        self.chart = Chart(np.broadcast_to(np.asarray(cell, float), 2), np.zeros(2), None)
        self.bounded = bounds is not None
        if bounds is not None:
            if len(bounds) != 2 or not all(
                len(b) == 2 and -math.inf < b[0] < b[1] < math.inf for b in bounds
            ):
                raise ConfigError(f"--coverage.bounds must be [[x0, x1], [y0, y1]], rising, but is {bounds}.")
            low, high = np.transpose(bounds)
            shape = np.ceil((high - low) / self.chart.cell - 1e-9)
            if shape.prod() > MAX_CELLS:
                raise ConfigError(f"--coverage.bounds hold over {MAX_CELLS:,} cells. Raise --coverage.cell.")
            self.chart = Chart(self.chart.cell, low, np.ones(shape.astype(int), bool))

    def join(self, run: Run) -> None:
        #: Steps that ended in each cell.
        self.visits: Counter[tuple[int, ...]] = Counter()
        #: Each environment's running path; the latest whole ones; their cells since the last report.
        self._running: dict[int, np.ndarray] = {}
        self._paths: list[np.ndarray] = []
        self._episode_cells: list[int] = []
        self.cadence.default_to(run.clock.budget // 50)
        self.cadence.done(0)
        if not self.bounded and (self.chart.cell == 1).all():
            source, plans = collecting(run, "--coverage.enabled").source, []
            for make in [partial(source.make_task, task) for task in source.tasks] or [partial(source.make)]:
                with own_randomness(0), closing(make()) as env:
                    if (plan := floor_plan(env)) is not None:
                        plans.append(plan)
            if plans:
                self.chart = Chart(self.chart.cell, np.full(2, -0.5), overlay(plans), downward=True)
        if self.chart.free is None:
            notices.warning("The share of cells visited, explore/coverage, needs --coverage.bounds.")

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: object, batch: Round, *args: object
    ) -> None:
        run = run_of(trainer)
        rollout, clock = batch.rollout, run.clock
        steps = None
        if rollout is not None and rollout.position is not None:
            steps = [part.numpy() for part in (rollout.position, rollout.first, rollout.done, rollout.valid)]
        for rank, share in enumerate(clock.ranks.gather(steps)):
            if share is not None:
                self._follow(rank, *share)
        if not self.visits:
            raise ConfigError(
                '--coverage.enabled needs step() to report info["position"] as (x, y). To take it from '
                "elsewhere, add the wrapper lightning_rl.envs.wrappers.Position."
            )
        if self.cadence.due(clock) or clock.over:
            self._report(run.algorithm)
        due = (
            steps * self.pictures // clock.budget
            for steps in (clock.env_steps - batch.steps, clock.env_steps)
        )
        if self.pictures and clock.ranks.rank == 0 and (next(due) < next(due) or clock.over):
            with clock.timing("log"):
                self._draw(run)

    def _follow(
        self, rank: int, position: np.ndarray, first: np.ndarray, done: np.ndarray, valid: np.ndarray
    ) -> None:
        known = valid & np.isfinite(position).all(-1)
        self.visits.update(self.chart.cells(position[known]))
        for column in range(first.shape[1]):
            env, starts = rank * first.shape[1] + column, np.flatnonzero(first[1:, column]) + 1
            for rows in np.split(np.arange(len(first)), starts):
                earlier = [] if first[rows[0], column] or env not in self._running else [self._running[env]]
                path = np.concatenate([*earlier, position[rows[known[rows, column]], column]])[-MAX_PATH:]
                self._running[env] = path
                if (done[rows, column] & valid[rows, column]).any():
                    self._paths = [*self._paths, path][-PATHS:]
                    self._episode_cells.append(len(set(self.chart.cells(path))))

    def _report(self, algorithm: Algorithm) -> None:
        metrics: dict[str, float] = {"explore/cells": len(self.visits)}
        if self._episode_cells:
            metrics["explore/episode_cells"] = fmean(self._episode_cells)
        if self.chart.free is not None:
            metrics["explore/coverage"] = self.chart.share(self.visits)
        self._episode_cells = []
        self.cadence.done(algorithm.clock.env_steps)
        algorithm.report(metrics)

    def _draw(self, run: Run) -> None:
        name = f"step_{run.clock.env_steps:09d}.png"
        with drawing(run.algorithm, "explore", "the coverage pictures") as folder:
            self.chart.save(folder / "heat_map" / name, self.chart.heat_map, self.visits)
            paths = self._paths or list(self._running.values())[:PATHS]
            self.chart.save(folder / "paths" / name, self.chart.paths, paths)
            for part in run.algorithm.extensions.values():
                if isinstance(part, Bonus) and (graph := part.landmark_graph()):
                    self.chart.save(folder / "landmarks" / name, self.chart.graph, *graph)

    def state_dict(self) -> dict[str, Any]:
        paths = to_tensors({"running": self._running, "paths": self._paths})
        cells = {"visits": dict(self.visits), "episode_cells": list(self._episode_cells)}
        return paths | cells | {"last_step": self.cadence.last_step}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.visits, self._episode_cells = Counter(state_dict["visits"]), state_dict["episode_cells"]
        self._running, self._paths = to_arrays((state_dict["running"], state_dict["paths"]))
        self.cadence.done(state_dict["last_step"])
