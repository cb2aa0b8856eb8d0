"""What the datamodules of online and offline training have in common."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from torchrl.checkpoint import GlobalRNGState

from lightning_rl.backend.ranks import Ranks
from lightning_rl.core.batches import Round, Transitions
from lightning_rl.core.clock import Clock
from lightning_rl.core.randomness import restore_globals
from lightning_rl.data.collect.runners import Runners
from lightning_rl.envs.seeding import derive_seed, seed_globals
from lightning_rl.envs.tasks import Task
from lightning_rl.errors import ConfigError, at_least, between, notice_once
from lightning_rl.imports import plain
from lightning_rl.spaces import Spaces

# Lightning 2.6 trips this warning of torch's on every dataloader; users can do nothing about it.
warnings.filterwarnings("ignore", ".*isinstance.treespec, LeafSpec", module="lightning")

#: Updates in a round that collects nothing: enough to hide the loop's cost, and few for any cadence.
ROUND_UPDATES = 10


class RoundDataModule(LightningDataModule):
    """Holds a run's options, seed and clock. A subclass supplies the spaces and the rounds."""

    #: The options that a resumed run may change.
    adjustable_options: frozenset[str] = frozenset()

    spaces: Spaces

    def __init__(self, arguments: dict[str, Any], counts: Sequence[str], offline: bool) -> None:
        super().__init__()
        # Not `save_hyperparameters`, which would put a factory in the checkpoint as a pickle.
        given = {name: x for name, x in arguments.items() if name not in ("self", "__class__", "runners")}
        self.options = plain(given) | {name: _whole(name, given[name]) for name in ("seed", *counts)}
        at_least(1, "", steps=given["steps"])
        between(0, 2**32 - 1, "", seed=given["seed"])
        self.runners: Runners = arguments.get("runners") or Runners()
        self.clock = Clock(int(given["steps"]), offline=offline)
        #: About the data set, if there is one.
        self.metrics: dict[str, float] = {}
        self._weights_only = False
        self._saved_rng: dict[str, Any] | None = None

    @property
    def tasks(self) -> Sequence[Task]:
        """Those that are evaluated."""
        raise NotImplementedError

    def probe_spaces(self) -> Spaces:
        """The spaces, before `setup`."""
        raise NotImplementedError

    def _read_spaces(self, algorithm: Any, like: Spaces | None) -> None:
        """Open the environments or the data, as weights that were trained on `like` need them."""
        raise NotImplementedError

    def read_like(self, algorithm: Any, trained_on: Spaces) -> bool:
        """After `setup`: suit weights that are about to be loaded. Returns whether `spaces` changed."""
        if self.spaces.like(trained_on).with_images(algorithm.images_option).same_as(self.spaces):
            return False
        seed_globals(self.seed)
        self._read_spaces(algorithm, trained_on)
        seed_globals(self.seed)
        return True

    def held_out_metrics(self, algorithm: Any) -> dict[str, float]:
        """The algorithm's losses on data that it does not learn from, if there is any."""
        return {}

    def contexts(self, seed: int) -> list[Transitions]:
        """What a meta-learner is told about each of `tasks`."""
        return []

    def _begin_run(self, ranks: Ranks) -> None:
        notice_once.cache_clear()
        self.clock, self._saved_rng = Clock(self.clock.budget, ranks, self.clock.offline), None
        seed = self.options["seed"]
        self.seed: int = ranks.gather(int(torch.randint(2**31, ())) if seed is None else seed)[0]
        seed_globals(self.seed)

    def own_seed(self, *keys: int) -> int:
        """A stream of the run's seed that no other rank has."""
        rank = self.clock.ranks.rank
        return derive_seed(self.seed, *keys, *([rank] if rank else []))

    def _restore_randomness(self) -> None:
        """Just before a round, since restoring simulators and starting callbacks may draw numbers."""
        if self._saved_rng is not None:
            restore_globals(self._saved_rng)
            self._saved_rng = None

    def _randomness(self) -> dict[str, Any]:
        return self._saved_rng or GlobalRNGState().state_dict()

    @contextmanager
    def left_out(self) -> Iterator[None]:
        """For weights-only saves. Lightning asks for our state even then, and that waits for runners."""
        self._weights_only = True
        try:
            yield
        finally:
            self._weights_only = False


def _whole(name: str, value: float | None) -> int | None:
    """From Python, counts are often written as `1e4`."""
    if value is not None and not float(value).is_integer():
        raise ConfigError(f"--data.{name} must be a whole number, but is {value}.")
    return None if value is None else int(value)


def round_sizes(done: int, total: int) -> list[int]:
    """The updates of each round to come. Rounds end at the same counts wherever a run was resumed."""
    ends = [*range((done // ROUND_UPDATES + 1) * ROUND_UPDATES, total, ROUND_UPDATES), total]
    return [end - start for start, end in zip([done, *ends], ends, strict=False) if end > start]


class Rounds:
    """The train dataloader. It has a length because Lightning prefetches from a loader without one, which
    would collect each round with the weights from before the previous update.
    """

    def __init__(self, rounds: Callable[[], Iterator[Round]], most: int) -> None:
        self._rounds, self._most = rounds, most

    def __len__(self) -> int:
        return self._most

    def __iter__(self) -> Iterator[Round]:
        return self._rounds()
