"""What the datamodules of online and offline training have in common."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Annotated, Any, cast

import torch
from lightning.pytorch import LightningDataModule, Trainer

from lightning_rl.backend.links import watch_links
from lightning_rl.backend.ranks import Ranks
from lightning_rl.config.schema import between, check_options, options_of, whole_numbers
from lightning_rl.core.algorithm import Algorithm
from lightning_rl.core.clock import Clock
from lightning_rl.core.memory import Estimate
from lightning_rl.core.randomness import global_state, restore_globals
from lightning_rl.core.run import DataSource, Run, Sharing
from lightning_rl.core.trainer import check_ranks, check_trainer, equip, leave_mps, trial_rounds
from lightning_rl.data.collect.runners import Runners
from lightning_rl.data.datasets.table import Table
from lightning_rl.envs.agents.options import Agents
from lightning_rl.envs.seeding import derive_seed, seed_globals
from lightning_rl.envs.source import EnvSource
from lightning_rl.errors import ConfigError, notice_once, notices
from lightning_rl.imports import plain
from lightning_rl.spaces import Spaces

# Lightning 2.6 trips this warning of torch's on every dataloader; users can do nothing about it.
warnings.filterwarnings("ignore", ".*isinstance.treespec, LeafSpec", module="lightning")

#: Updates in a round that collects nothing: enough to hide the loop's cost, and few for any cadence.
ROUND_UPDATES = 10
Seed = Annotated[int, between(0, 2**32 - 1)]


class RoundDataModule(LightningDataModule):
    """Holds a run's options, seed and clock, as a `DataSource`. A subclass supplies the rounds."""

    #: The options that a resumed run may change.
    adjustable_options: frozenset[str] = frozenset()
    spaces: Spaces
    current_run: Run
    round_steps: int = ROUND_UPDATES
    rollout_steps: int = 0
    #: The data set, if there is one.
    table: Table | None = None

    def __init__(self, kind: type, arguments: dict[str, Any], offline: bool) -> None:
        super().__init__()
        self.kind, self.seeded = kind, arguments["seed"] is not None
        given = {name: arguments[name] for name in options_of(kind) if name not in ("runners", "agents")}
        check_options(kind, "", {name: given[name] for name in ("seed", "steps")})
        check_options(kind, "data", given)
        # Not `save_hyperparameters`, which would put a factory in the checkpoint as a pickle.
        self.options = plain(given) | whole_numbers(
            kind, "data", {name: x for name, x in given.items() if name not in options_of(EnvSource)}
        )
        self.runners: Runners = arguments.get("runners") or Runners()
        self.agents: Agents = arguments.get("agents") or Agents()
        self.timeout, self.clock = self.runners.timeout, Clock(int(given["steps"]), offline=offline)
        self._weights_only, self._set_up_by = False, 0
        self._saved_rng: dict[str, Any] | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy has joined no run."""
        return {name: part for name, part in vars(self).items() if name != "current_run"}

    def _make_source(self, arguments: dict[str, Any]) -> EnvSource:
        source = EnvSource.from_options(arguments)
        self.options["tasks"] = plain([task.describe() for task in source.tasks])
        self.options["info_keys"] = list(source.info_keys)
        return source

    def probe_spaces(self) -> Spaces:
        """The spaces, before `setup`."""
        raise NotImplementedError

    def wants_gpu(self, algorithm: Algorithm) -> bool:
        """Before `setup`. Small networks spend longer reaching a GPU than they save there."""
        return self.probe_spaces().has_images

    def sharing(self) -> Sharing | None:
        return None

    def _read_spaces(self, like: Spaces | None) -> None:
        """Open the environments or the data, as weights that were trained on `like` need them."""
        raise NotImplementedError

    def _goes_on(self, stage: str) -> bool:
        """Equip the trainer, and say whether it only plays the algorithm that was set up here before."""
        trainer = cast(Trainer, self.trainer)
        if stage == "predict":
            raise ConfigError("Trainer.predict does not apply here. Use the algorithm's policy.predict.")
        notice_once.cache_clear()
        leave_mps(trainer)
        check_trainer(trainer)
        check_ranks(trainer)
        equip(trainer)
        run, earlier, self._set_up_by = getattr(self, "current_run", None), self._set_up_by, id(trainer)
        if stage == "fit" or run is None or run.algorithm is not trainer.lightning_module:
            return False
        if earlier != id(trainer):
            self.current_run = Run(self.current_run.algorithm, run.data, self.clock, trainer.default_root_dir)
        self.current_run.fitting = False
        return True

    def val_dataloader(self) -> "Rounds":
        """One batch: an evaluation's episodes."""
        return Rounds(self._evaluated, 1)

    test_dataloader = val_dataloader

    def _evaluated(self) -> Iterator[Any]:
        assert self.current_run.validating is not None
        yield list(self.current_run.validating.episodes)

    def _steps_in_epoch(self) -> int:
        """At most."""
        clock = self.clock
        return 0 if clock.over else min(self.current_run.epoch_steps, clock.budget - clock.step)

    def _begin_run(self, data: DataSource, check: Callable[[Algorithm, int], None]) -> None:
        """`check` refuses an algorithm, or a number of ranks."""
        trainer = cast(Trainer, self.trainer)
        algorithm = cast(Algorithm, trainer.lightning_module)
        ranks = Ranks(trainer.global_rank, trainer.world_size)
        check(algorithm, ranks.size)
        if trainer.num_nodes > 1:
            watch_links(ranks)
        self.clock, self._saved_rng = Clock(self.clock.budget, ranks, self.clock.offline), None
        how = trainer.state.fn == "fit", trial_rounds(trainer)
        self.current_run = Run(algorithm, data, self.clock, trainer.default_root_dir, *how)
        self.current_run.memory = Estimate(trainer.num_devices)
        self._device, seed = trainer.strategy.root_device, self.options["seed"]
        self.seed: int = ranks.gather(int(torch.randint(2**31, ())) if seed is None else seed)[0]
        seed_globals(self.seed)
        self._read_spaces(algorithm.built_for)
        for remark in self.spaces.remarks():
            notices.warning(remark)

    def read_like(self, trained_on: Spaces) -> bool:
        images = self.current_run.algorithm.images_option
        if self.spaces.like(trained_on).with_images(images).same_as(self.spaces):
            return False
        seed_globals(self.seed)
        self._read_spaces(trained_on)
        seed_globals(self.seed)
        return True

    def metrics(self) -> dict[str, float]:
        about = self.table.metrics if self.table is not None else {}
        return {name: value for name, value in about.items() if name not in self.clock.latest}

    def validate(self) -> dict[str, float]:
        return {}

    def describe(self) -> dict[str, Any]:
        data = {name: value for name, value in self.options.items() if name not in ("seed", "steps")}
        return {"data": data, "runners": asdict(self.runners), "agents": self.agents.describe()}

    def dataset(self) -> dict[str, Any] | None:
        if (table := self.table) is None:
            return None
        profile = {name.removeprefix("dataset/"): value for name, value in table.metrics.items()}
        return {
            "name": os.path.basename(table.name) if os.path.isabs(table.name) else table.name,
            "source": table.name,
            "digest": table.fingerprint,
            "profile": profile,
            "offline": self.clock.offline,
        }

    def stamp(self, checkpoint: dict[str, Any]) -> None:
        if self.clock.offline and self.table is not None:
            checkpoint["dataset"] = self.table.fingerprint

    def own_seed(self, *keys: int) -> int:
        rank = self.clock.ranks.rank
        return derive_seed(self.seed, *keys, *([rank] if rank else []))

    def _restore_randomness(self) -> None:
        """Just before a round, since restoring simulators and starting callbacks may draw numbers."""
        if self._saved_rng is not None:
            restore_globals(self._saved_rng)
            self._saved_rng = None

    def _randomness(self) -> dict[str, Any]:
        return self._saved_rng or global_state()

    @contextmanager
    def left_out(self) -> Iterator[None]:
        self._weights_only = True
        try:
            yield
        finally:
            self._weights_only = False


def round_sizes(done: int, total: int) -> list[int]:
    """The updates of each round to come. Rounds end at the same counts wherever a run was resumed."""
    ends = [*range((done // ROUND_UPDATES + 1) * ROUND_UPDATES, total, ROUND_UPDATES), total]
    return [end - start for start, end in zip([done, *ends], ends, strict=False) if end > start]


class Rounds:
    """A dataloader. It has a length because Lightning prefetches from a loader without one, which
    would collect each round with the weights from before the previous update.
    """

    def __init__(self, rounds: Callable[[], Iterator[Any]], most: int) -> None:
        self._rounds, self._most = rounds, most

    def __len__(self) -> int:
        return self._most

    def __iter__(self) -> Iterator[Any]:
        return self._rounds()
