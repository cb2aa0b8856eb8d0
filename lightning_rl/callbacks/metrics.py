"""The periodic report on training."""

import re
import sys
import time
from dataclasses import asdict
from functools import partial
from typing import Any

import psutil
from lightning.pytorch import LightningModule, Trainer

from lightning_rl.config.schema import Positive, Whole
from lightning_rl.core.batches import Episode, Round
from lightning_rl.core.callback import RunCallback
from lightning_rl.core.clock import Cadence
from lightning_rl.core.run import Run, run_of
from lightning_rl.data.collect.episodes import by_task, mean_return, summarize
from lightning_rl.data.online import EnvDataModule
from lightning_rl.envs.infos import matches
from lightning_rl.envs.reading import LOG_PREFIX
from lightning_rl.errors import notices

SECTIONS = ("collect", "update", "evaluate", "log", "save")
# A process's first learning rounds compile and allocate, and stay out of the steady rate.
SETTLING_ROUNDS = 3
#: The default of `log_every_n_steps`, which cannot be told from the same value given.
LIGHTNINGS_INTERVAL = 50


def process_age() -> float:
    started = psutil.Process().create_time()
    if sys.platform == "linux":  # It rounds the boot time to a second; this cancels it.
        return time.clock_gettime(time.CLOCK_BOOTTIME) - (started - psutil.boot_time())
    return time.time() - started


def _note_unmatched(run: Run) -> None:
    logged = [re.fullmatch(r"(?:train|eval)/log/(.*)_sum", name) for name in run.clock.latest]
    names = [prefix + found[1] for found in logged if found for prefix in ("", LOG_PREFIX)]
    for pattern in run.data.source.info_keys if run.data.source else ():
        if not any(matches(name, (pattern,)) for name in names):
            notices.warning(f"--data.info_keys {pattern} matched no number in a finished episode's info.")


class TrainingMetrics(RunCallback):
    """Logs episode statistics, losses, the replay buffer's state, speed, timings and memory use.

    Args:
        every: The number of steps between logged points. Default: a 200th of the budget and at least 50,
            unless `every_seconds` is set.
        every_seconds: The number of seconds between logged points. Default: by steps only.
    """

    def __init__(self, every: Whole | None = None, every_seconds: Positive | None = None) -> None:
        self.take_options(TrainingMetrics, "log", locals())
        self.cadence = Cadence(every, every_seconds)

    def join(self, run: Run) -> None:
        if (every := run.algorithm.trainer.log_every_n_steps) != LIGHTNINGS_INTERVAL:
            self.cadence, run.options["log"] = Cadence(every), {"every": every, "every_seconds": None}
        self.cadence.default_to(max(run.clock.budget // 200, LIGHTNINGS_INTERVAL))
        run.monitoring.subscribe(partial(self._catch_up, run))
        self._restored = False
        self.cadence.done(0)
        self._episodes: list[Episode] = []
        self._totals = dict.fromkeys(
            ["episodes", "reward", "earning_steps", "steady_steps", "steady_seconds"], 0.0
        )

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        clock = run_of(trainer).clock
        if clock.step and not self._restored:  # The run began without this callback.
            self.cadence.done(clock.step)
            self._totals["earlier_updates"] = clock.updates - clock.pretrain_updates
        self._learning_rounds = 0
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
        run.logged = not clock.pretraining and (pretrains or self.cadence.due(clock))
        if run.logged:
            self._report(run)
        run.logged |= clock.over

    def _catch_up(self, run: Run) -> None:
        if run.clock.step > self.cadence.last_step:
            self._report(run)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        run = run_of(trainer)
        # An interrupted run keeps its part-filled window, so that its curve is the uninterrupted one.
        if run.clock.over:
            self._catch_up(run)
            _note_unmatched(run)
        if self._totals["steady_seconds"]:
            steady = self._totals["steady_steps"] / self._totals["steady_seconds"]
            run.clock.latest["perf/steps_per_second"] = steady

    def _report(self, run: Run) -> None:
        algorithm, clock, data, totals = run.algorithm, run.clock, run.data, self._totals
        with clock.timing("log"):
            mark = (clock.seconds, clock.step, clock.updates)
            seconds, steps, updates = (now - then for now, then in zip(mark, self._mark, strict=True))
            totals["episodes"] += len(self._episodes)
            metrics = summarize(self._episodes, "train", run.knows_success, clock.latest)
            metrics |= algorithm.meter.drain()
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
                "perf/memory_mb": psutil.Process().memory_info().rss / 2**20,
            }
            metrics |= {
                f"time/{section}": clock.sections[section] for section in (*SECTIONS, *clock.sections)
            }
            if self._startup is not None:
                metrics["time/startup"], self._startup = self._startup, None
            metrics |= data.metrics()
            if algorithm.needs.replay and totals["earning_steps"]:
                earned = clock.updates - clock.pretrain_updates - totals.get("earlier_updates", 0)
                metrics["replay/ratio"] = earned / totals["earning_steps"]
            self._episodes, self._mark, totals["reward"] = [], mark, 0.0
            self.cadence.done(clock.step)
            algorithm.report_logged()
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
        self._totals, self._restored = dict(state_dict["totals"]), True
        self.cadence.done(state_dict["last_step"])
