"""A periodic look at a world model, with no learning."""

from collections import defaultdict
from functools import partial
from statistics import fmean
from typing import TYPE_CHECKING, Any, cast

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from lightning_rl.algorithms.dreamer.predictions import draw_predictions
from lightning_rl.config.schema import Count, Positive, Whole, at_least, check_option
from lightning_rl.core.batches import Rollout
from lightning_rl.core.callback import RunCallback
from lightning_rl.core.clock import Cadence
from lightning_rl.core.randomness import own_randomness
from lightning_rl.core.run import EvaluationResult, Run, run_of
from lightning_rl.data.online import EnvDataModule
from lightning_rl.data.replay.sequences import SequenceReplay, Sequences
from lightning_rl.envs.seeding import REPORTING, derive_seed
from lightning_rl.errors import ConfigError
from lightning_rl.functional.tensors import each
from lightning_rl.runs.pictures import drawing

if TYPE_CHECKING:
    from lightning_rl.algorithms.dreamer.algorithm import DreamerV3

DEFAULT_BUFFER_SIZE = 4096
DEFAULT_BATCHES = 4


class Report(RunCallback):
    """Logs DreamerV3's losses and open-loop predictions, on training data and on evaluation episodes.

    It does nothing for an algorithm that has no world model.

    Args:
        every: The number of steps between reports. There is also one at the end, and 0 turns them off.
            Default: a tenth of the budget, unless `every_seconds` is set.
        every_seconds: The number of seconds between reports. Default: by steps only.
        batches: The number of batches that a report draws from each of the two sources. Default: 4.
        buffer_size: The number of latest evaluation steps that are kept for the reports. Default: 4,096.
    """

    def __init__(
        self,
        every: Whole | None = None,
        every_seconds: Positive | None = None,
        batches: Count | None = None,
        buffer_size: int | None = None,
    ) -> None:
        self.take_options(Report, "report", locals())
        self.cadence = Cadence(every, every_seconds)
        self.batches, self.buffer_size = batches or DEFAULT_BATCHES, buffer_size
        options = {"every": every, "every_seconds": every_seconds, "batches": batches}
        self._given = [name for name, value in (options | {"buffer_size": buffer_size}).items() if value]
        #: Evaluation's experience; None if there are no reports.
        self.replay: SequenceReplay | None = None

    def join(self, run: Run) -> None:
        data, needs, self.replay = run.data, run.algorithm.needs.replay, None
        if needs is None or needs.length is None or not _is_dreamer(run.algorithm):
            if self._given:
                name = type(run.algorithm).__name__
                raise ConfigError(f"--report.{self._given[0]} needs a world model, and {name} has none.")
            return
        check_option("report.buffer_size", at_least(needs.length + 1), self.buffer_size)
        self.cadence.default_to(run.clock.budget // 10)
        self.cadence.done(0)
        if not self.cadence.enabled:
            return
        capacity = self.buffer_size or max(DEFAULT_BUFFER_SIZE, needs.length + 1)
        self.replay = SequenceReplay(
            data.spaces, needs, capacity, 1, batch_device=run.algorithm.trainer.strategy.root_device
        )
        run.evaluated.subscribe(partial(_keep, self.replay))

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.replay is not None and (evaluation := run_of(trainer).evaluation) is not None:
            evaluation.keep_rollouts = True

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: object) -> None:
        run = run_of(trainer)
        clock = run.clock
        if self.replay is None or not (self.cadence.due(clock) or clock.over):
            return
        if (evaluation := run.evaluation) is not None:
            evaluation.poll(run)
        if clock.ranks.rank == 0:
            seed = derive_seed(run.data.seed, REPORTING, clock.env_steps)
            with clock.timing("log"), own_randomness(seed), torch.no_grad():
                for name, replay in {
                    "train": cast(SequenceReplay, cast(EnvDataModule, run.data).replay),
                    "eval": self.replay,
                }.items():
                    if replay.ready:
                        batches = [replay.peek(torch.default_generator) for _ in range(self.batches)]
                        self._report(cast("DreamerV3", run.algorithm), name, batches)
        self.cadence.done(clock.env_steps)

    def _report(self, algorithm: "DreamerV3", source: str, batches: list[Sequences]) -> None:
        values, seen = defaultdict(list), len(batches[0].first) // 2
        for batch in batches:
            outcome = algorithm.assess(batch)
            truth, model = algorithm.open_loop(batch, seen)
            # Nothing that the model saw tells how the next episode begins.
            known = batch.first[seen:].cumsum(0) == 0
            for name, value in (outcome.losses | {"kl": outcome.statistics["kl"]}).items():
                values[name].append(float(value))
            last_seen = {name: part[seen - 1].expand_as(part) for name, part in truth.items()}
            for name, guess in {"open_loop_error": model, "repeat_error": last_seen}.items():
                values[name] += _squared_error(guess, truth)[seen:][known].tolist()
        algorithm.report({f"report/{source}/{name}": fmean(part) for name, part in values.items() if part})
        with drawing(algorithm, f"report/{source}", "the report's pictures") as folder:
            draw_predictions(truth, model, known, folder, algorithm.clock.env_steps)

    def state_dict(self) -> dict[str, Any]:
        if self.replay is None:
            return {}
        return {"last_step": self.cadence.last_step, "replay": self.replay.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.cadence.done(state_dict["last_step"])
        # With another --report.buffer_size it starts empty, and the next evaluation fills it.
        if self.replay is not None and state_dict["replay"]["rows"] == self.replay.rows:
            self.replay.load_state_dict(state_dict["replay"])


def _squared_error(guess: dict[str, Tensor], truth: dict[str, Tensor]) -> Tensor:
    return torch.stack([(guess[name] - truth[name]).square().flatten(2).sum(-1) for name in truth]).sum(0)


def _keep(replay: SequenceReplay, result: EvaluationResult) -> None:
    """The copies one after another, as one stream. Each begins an episode, so none carries into the next."""
    for wave in result.rollouts:
        steps = {name: part for name, part in vars(wave).items() if name != "state"}
        replay.extend(
            Rollout(state={}, **each(lambda x: x.transpose(0, 1).flatten(0, 1).unsqueeze(1), steps))
        )


def _is_dreamer(algorithm: object) -> bool:
    # Not at the top, since every run has this callback, and few need TorchRL's modules.
    from lightning_rl.algorithms.dreamer.algorithm import DreamerV3

    return isinstance(algorithm, DreamerV3)
