"""A periodic look at a world model, with no learning."""

from collections import defaultdict
from statistics import fmean
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor

from lightning_rl.algorithms.dreamer.predictions import draw_predictions
from lightning_rl.callbacks.evaluation import find_evaluation
from lightning_rl.core.batches import Rollout
from lightning_rl.core.clock import Cadence
from lightning_rl.core.randomness import own_randomness
from lightning_rl.data.replay.sequences import SequenceReplay, Sequences
from lightning_rl.envs.seeding import REPORTING, derive_seed
from lightning_rl.errors import ConfigError, at_least
from lightning_rl.runs.folder import RunFolder
from lightning_rl.runs.pictures import dispensable

DEFAULT_BUFFER_SIZE = 4096
DEFAULT_BATCHES = 4


class Report(Callback):
    """Logs a world model's losses and open-loop prediction, on the training replay and on evaluation's own.

    It does nothing for an algorithm that has no world model.

    Args:
        every: Steps between reports. Default: a tenth of the budget. 0 turns them off.
        every_seconds: Seconds between reports.
        batches: Batches drawn from each replay. Default: 4.
        buffer_size: The latest evaluation steps to keep. Default: 4,096.
    """

    def __init__(
        self,
        every: int | None = None,
        every_seconds: float | None = None,
        batches: int | None = None,
        buffer_size: int | None = None,
    ) -> None:
        at_least(1, "report", batches=batches)
        self.cadence = Cadence("report", every, every_seconds)
        self.batches, self.buffer_size = batches or DEFAULT_BATCHES, buffer_size
        options = {"every": every, "every_seconds": every_seconds, "batches": batches}
        self._given = [name for name, value in (options | {"buffer_size": buffer_size}).items() if value]
        #: Evaluation's experience; None if there are no reports.
        self.replay: SequenceReplay | None = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        data, needs, self.replay = trainer.datamodule, pl_module.needs.replay, None
        if not hasattr(pl_module, "open_loop"):
            if self._given:
                name = type(pl_module).__name__
                raise ConfigError(f"--report.{self._given[0]} needs a world model, and {name} has none.")
            return
        at_least(needs.length + 1, "report", buffer_size=self.buffer_size)
        self.cadence.default_to(data.clock.budget // 10)
        self.cadence.done(0)
        if not self.cadence.enabled:
            return
        capacity = self.buffer_size or max(DEFAULT_BUFFER_SIZE, needs.length + 1)
        self.replay = SequenceReplay(
            data.spaces, needs, capacity, 1, batch_device=trainer.strategy.root_device
        )
        if (evaluation := find_evaluation(trainer)) is not None and self._keep not in evaluation.recorders:
            evaluation.recorders.append(self._keep)

    def _keep(self, wave: Rollout) -> None:
        if self.replay is not None:
            self.replay.extend(_end_to_end(wave))

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *args: Any) -> None:
        clock = pl_module.clock
        if self.replay is None or not (self.cadence.due(clock) or clock.over):
            return
        if (evaluation := find_evaluation(trainer)) is not None:
            evaluation.poll(pl_module)  # So that the order of the callbacks does not matter.
        if clock.ranks.rank == 0:
            seed = derive_seed(trainer.datamodule.seed, REPORTING, clock.env_steps)
            with clock.timing("log"), own_randomness(seed), torch.no_grad():
                for name, replay in {"train": trainer.datamodule.replay, "eval": self.replay}.items():
                    if replay.ready:
                        batches = [replay.peek(torch.default_generator) for _ in range(self.batches)]
                        self._report(trainer, pl_module, name, batches)
        self.cadence.done(clock.env_steps)

    def _report(self, trainer: Trainer, algorithm: Any, source: str, batches: list[Sequences]) -> None:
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
        folder = RunFolder(trainer.default_root_dir).artifacts / "report" / source
        with dispensable("the report's pictures"):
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


def _end_to_end(wave: Rollout) -> Rollout:
    """The copies one after another, as one stream. Each begins an episode, so none carries into the next."""

    def line_up(part: Any) -> Any:
        if isinstance(part, dict):
            return {name: line_up(value) for name, value in part.items()}
        return part.transpose(0, 1).flatten(0, 1).unsqueeze(1)

    names = ("obs", "action", "reward", "next_obs", "terminated", "truncated", "first", "valid", "recorded")
    return Rollout(state={}, **{name: line_up(getattr(wave, name)) for name in names})
