"""How a meta-learner's return on unseen tasks depends on its context."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from lightning.pytorch import LightningModule, Trainer

from lightning_rl.algorithms.meta_awac.algorithm import MetaAWAC
from lightning_rl.config.schema import Count, Whole
from lightning_rl.core.callback import RunCallback
from lightning_rl.core.clock import Cadence
from lightning_rl.core.run import Run, run_of
from lightning_rl.data.collect.episodes import mean_return
from lightning_rl.data.collect.whole_episodes import MAX_EPISODE_STEPS, Play
from lightning_rl.envs.seeding import CONTEXT
from lightning_rl.envs.source import EnvSource
from lightning_rl.errors import ConfigError, TrainingError
from lightning_rl.evaluation.playing import collector_for, play_tasks
from lightning_rl.runs.pictures import drawing, save_figure

DEFAULT_DRAWS, DEFAULT_EPISODES = 4, 5


class Adaptation(RunCallback):
    """Measures how a meta-learner's return on unseen tasks grows with the amount of context that it gets.

    It also plays each task with another task's context: a policy that scores the same with either has not
    learned to use it. It does nothing for other algorithms.

    Args:
        sizes: The amounts of context to try, in steps. Default: 0, then powers of two up to
            --model.context_size.
        draws: The number of contexts of each size that are tried for each task. Default: 4.
        episodes: The number of episodes that are played with each context. Default: 5.
        every: The number of updates between measurements. Default: only at the end.
    """

    def __init__(
        self,
        sizes: Sequence[Whole] | None = None,
        draws: Count | None = None,
        episodes: Count | None = None,
        every: Whole | None = None,
    ) -> None:
        self.take_options(Adaptation, "meta", locals())
        options = {"sizes": sizes, "draws": draws, "episodes": episodes, "every": every}
        self._given = [name for name, value in options.items() if value]
        self.sizes, self.draws, self.episodes = sizes, draws or DEFAULT_DRAWS, episodes or DEFAULT_EPISODES
        self.cadence = Cadence(every)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        run = run_of(trainer)
        meta = isinstance(run.algorithm, MetaAWAC)
        self._active = meta and run.data.source is not None and self.sizes != []
        if self._given and not self._active:
            lacking = (
                "a --data.env to play in"
                if meta
                else f"a meta-learner, and {type(run.algorithm).__name__} is none"
            )
            raise ConfigError(f"--meta.{self._given[0]} needs {lacking}.")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.cadence.done(run_of(trainer).clock.step)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: object) -> None:
        run = run_of(trainer)
        clock = run.clock
        if not (self._active and (self.cadence.due(clock) or clock.over)):
            return
        with clock.timing("evaluate"):
            try:
                curves = self.measure(run)
            except TrainingError as error:
                raise TrainingError(f"Adaptation failed at step {clock.step:,}: {error}.") from error
        run.algorithm.report(
            {f"meta/{kind}/{size}": x for kind, curve in curves.items() for size, x in curve.items()}
        )
        with drawing(run.algorithm, "meta", "the adaptation plot") as folder:
            save_figure(_draw(curves), folder / "adaptation.png", 110)
        self.cadence.done(clock.step)

    def measure(self, run: Run) -> dict[str, dict[int, float]]:
        """Mean returns by the kind and size of context. All are from the same starts."""
        algorithm, data, evaluation = cast(MetaAWAC, run.algorithm), run.data, run.evaluation
        policy, source = algorithm.policy, cast(EnvSource, data.source)
        how = (evaluation.deterministic, evaluation.max_steps) if evaluation else (True, MAX_EPISODE_STEPS)
        usual, tasks = policy.context_size, len(run.tasks)
        sizes = sorted(set(self.sizes or [0, usual, *(2**power for power in range(usual.bit_length()))]))
        kinds = ("return", "shuffled_return") if tasks > 1 else ("return",)
        scores: dict[str, dict[int, list[float]]] = {kind: {size: [] for size in sizes} for kind in kinds}
        with collector_for(run, self.episodes) as collector:
            for draw in range(self.draws):
                seed = data.own_seed(CONTEXT, run.clock.step, draw + 1)
                donors = _others(tasks, seed)
                for size in sizes:
                    own = algorithm.task_contexts(seed, size)
                    for kind, contexts in zip(kinds, (own, [own[donor] for donor in donors]), strict=False):
                        played = play_tasks(
                            collector, Play(self.episodes, seed, *how), source.each_task(), contexts
                        )
                        scores[kind][size].append(mean_return(played))
        return {
            kind: {size: float(np.mean(x)) for size, x in curve.items()} for kind, curve in scores.items()
        }


def _others(count: int, seed: int) -> list[int]:
    """For each place another, at random. A plain shuffle would leave some with their own."""
    order = np.random.default_rng(seed).permutation(count)
    return np.roll(order, 1)[np.argsort(order)].tolist()


def _draw(curves: dict[str, dict[int, float]]) -> Any:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5, 3.4), layout="constrained")
    axes = figure.subplots()
    for curve, label in zip(curves.values(), ("its own", "another task's"), strict=False):
        axes.plot(list(map(str, curve)), list(curve.values()), "o-", label=label)
    axes.set(xlabel="Steps of context", ylabel="Return on unseen tasks")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    return figure
