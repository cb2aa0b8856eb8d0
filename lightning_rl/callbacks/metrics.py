"""The periodic report on training."""

import time
from dataclasses import asdict
from typing import Any

import psutil
from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_rl.config.schema import Positive, Whole, check_options
from lightning_rl.core.batches import Episode, Round
from lightning_rl.core.clock import Cadence
from lightning_rl.core.run import Run, run_of
from lightning_rl.data.collect.episodes import by_task, mean_return, summarize
from lightning_rl.data.online import EnvDataModule

SECTIONS = ("collect", "update", "evaluate", "log", "save")
# A process's first learning rounds compile and allocate, and stay out of the steady rate.
SETTLING_ROUNDS = 3


def process_age() -> float:
    started = psutil.Process().create_time()
    if hasattr(time, "CLOCK_BOOTTIME"):  # Linux rounds the boot time to a second; this cancels it.
        return time.clock_gettime(time.CLOCK_BOOTTIME) - (started - psutil.boot_time())
    return time.time() - started


class TrainingMetrics(Callback):
    """Logs episode statistics, losses, the replay's state, speed, time per section and memory.

    Args:
        every: Steps between reports. Default: a 200th of the budget, and at least 50.
        every_seconds: Seconds between reports.
    """

    def __init__(self, every: Whole | None = None, every_seconds: Positive | None = None) -> None:
        check_options(TrainingMetrics, "log", locals())
        self.cadence = Cadence(every, every_seconds)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.cadence.default_to(max(run_of(trainer).clock.budget // 200, 50))
        self.cadence.done(0)
        self._episodes: list[Episode] = []
        self._totals = dict.fromkeys(
            ["episodes", "reward", "earning_steps", "steady_steps", "steady_seconds"], 0.0
        )

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        clock = run_of(trainer).clock
        self._learning_rounds, self._process = 0, psutil.Process()
        self._mark = (clock.seconds, clock.step, clock.updates)
        self._round_end = self._mark[:2]
        self._startup: float | None = process_age()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: object, batch: Round, *args: object
    ) -> None:
        run = run_of(trainer)
        clock, totals = run.clock, self._totals
        self._episodes += batch.episodes
        totals["reward"] += batch.total_reward
        totals["earning_steps"] += batch.earning_steps
        now = clock.seconds
        pretrains = batch.rollout is None and not clock.offline
        if self._learning_rounds >= SETTLING_ROUNDS and not pretrains:
            totals["steady_steps"] += clock.step - self._round_end[1]
            totals["steady_seconds"] += now - self._round_end[0]
        self._learning_rounds += batch.replay is None or batch.updates > 0
        self._round_end = (now, clock.step)
        if not clock.pretraining and (pretrains or self.cadence.due(clock)):
            self._report(run)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        run = run_of(trainer)
        # An interrupted run keeps its part-filled window, so that its curve is the uninterrupted one.
        if run.clock.over and run.clock.step > self.cadence.last_step:
            self._report(run)
        if self._totals["steady_seconds"]:
            steady = self._totals["steady_steps"] / self._totals["steady_seconds"]
            run.clock.latest["perf/steps_per_second"] = steady

    def _report(self, run: Run) -> None:
        algorithm, clock, data, totals = run.algorithm, run.clock, run.data, self._totals
        with clock.timing("log"):
            mark = (clock.seconds, clock.step, clock.updates)
            seconds, steps, updates = (now - then for now, then in zip(mark, self._mark, strict=True))
            totals["episodes"] += len(self._episodes)
            metrics = summarize(self._episodes, "train") | algorithm.meter.drain()
            if isinstance(data, EnvDataModule):
                mixed = data.task_mix.tasks if data.task_mix else ()
                metrics |= self._by_task([task.name for task in mixed]) if len(mixed) > 1 else {}
                metrics |= {
                    "train/reward": totals["reward"] / max(clock.step - self.cadence.last_step, 1),
                    "train/episodes": totals["episodes"],
                    "train/frames": clock.step * data.source.action_repeat,
                }
            metrics |= {
                "train/updates": clock.updates,
                "perf/steps_per_second": steps / seconds,
                "perf/updates_per_second": updates / seconds,
                "perf/memory_mb": self._process.memory_info().rss / 2**20,
            }
            metrics |= {
                f"time/{section}": clock.sections[section] for section in (*SECTIONS, *clock.sections)
            }
            if self._startup is not None:
                metrics["time/startup"], self._startup = self._startup, None
            metrics |= data.metrics()
            if algorithm.needs.replay and totals["earning_steps"]:
                metrics["replay/ratio"] = (clock.updates - clock.pretrain_updates) / totals["earning_steps"]
            self._episodes, self._mark, totals["reward"] = [], mark, 0.0
            self.cadence.done(clock.step)
            algorithm.report(metrics)

    def _by_task(self, names: list[str]) -> dict[str, float]:
        metrics, steps = {}, sum(episode.length for episode in self._episodes)
        for name, episodes in zip(names, by_task(self._episodes, len(names)), strict=True):
            total = f"task/{name}/episodes"
            metrics[total] = self._totals[total] = self._totals.get(total, 0) + len(episodes)
            if steps:
                metrics[f"task/{name}/share"] = sum(episode.length for episode in episodes) / steps
            if episodes:
                metrics[f"task/{name}/return"] = mean_return(episodes)
        return metrics

    def state_dict(self) -> dict[str, Any]:
        episodes = [asdict(episode) for episode in self._episodes]
        return {"episodes": episodes, "totals": dict(self._totals), "last_step": self.cadence.last_step}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._episodes = [Episode(**episode) for episode in state_dict["episodes"]]
        self._totals = dict(state_dict["totals"])
        self.cadence.done(state_dict["last_step"])
