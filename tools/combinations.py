"""Which parts work together, found by asking each part for its refusals."""

import functools
import itertools
import pkgutil
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

import lightning_rl
from lightning_rl import Algorithm, ConfigError, Extension, Runners
from lightning_rl.config.registry import ALGORITHMS, BONUSES
from lightning_rl.core.clock import Cadence
from lightning_rl.data.pairing import check_offline, check_online, refuse_extensions
from lightning_rl.features.goals.relabelling import GoalSpace, Relabelling
from lightning_rl.features.navigation.learners import DistanceLearner, LocomotionLearner
from lightning_rl.features.tasks.consolidation import Consolidation
from lightning_rl.features.vae.extension import Latents
from lightning_rl.spaces import Layout, Spaces


class Collector(NamedTuple):
    runners: Runners = Runners()
    ranks: int = 1
    #: The `--data` option that names a data set.
    reads: str | None = None


COLLECTORS = {
    "local": Collector(),
    "runners": Collector(Runners(2)),
    "async": Collector(Runners(2, max_lag=1)),
    "ray": Collector(Runners(2, engine="ray")),
    "ranks": Collector(ranks=2),
    "prefill": Collector(reads="prefill"),
    "dataset": Collector(reads="dataset"),
}
ACTIONS: dict[str, spaces.Space] = {
    "discrete": spaces.MultiDiscrete([2, 3], start=[0, -1]),
    "masked": spaces.Discrete(3),
    "bounded": spaces.Box(-1, 3, (2,)),
    "unbounded": spaces.Box(-np.inf, np.inf, (2,)),
    "mixed": spaces.Tuple([spaces.Discrete(2), spaces.Box(-1, 1, (1,))]),
}
#: Each one's section of the options, which holds one extension at a time, and an example of it.
EXTENSIONS: dict[str, tuple[str, Callable[[], Extension]]] = {
    **{name: ("explore", pkgutil.resolve_name(path)) for name, path in BONUSES.items()},
    "ewc": ("continual", lambda: Consolidation("ewc", 1.0, 1)),
    "dm": ("continual", lambda: Consolidation("dm", 1.0, 1)),
    "goals": ("goals", lambda: Relabelling(GoalSpace(), "future", 0.0, 0.0)),
    "vae": ("vae", lambda: Latents(None, Cadence(0), 0, 0, 1, 1.0, 1.0)),
    "distance": ("distance", DistanceLearner),
    "locomotion": ("locomotion", LocomotionLearner),
}
Pair = frozenset[str]
_DATA_OPTIONS = lightning_rl.EnvDataModule("any").options


class Combination(NamedTuple):
    algorithm: str
    collector: str
    actions: str
    extensions: tuple[str, ...] = ()

    @property
    def pairs(self) -> set[Pair]:
        return set(map(frozenset, itertools.combinations([*self[:3], *self.extensions], 2)))


def _exclusive(a: str, b: str) -> bool:
    return a in EXTENSIONS and b in EXTENSIONS and EXTENSIONS[a][0] == EXTENSIONS[b][0]


def _collects(algorithm: Algorithm, collector: Collector) -> bool:
    options = _DATA_OPTIONS | {"prefill": collector.reads}
    try:
        if collector.reads == "dataset":
            check_offline(algorithm, collector.ranks)
        else:
            check_online(algorithm, options, collector.runners, collector.ranks)
        if collector.reads:
            refuse_extensions(collector.reads, algorithm)
    except ConfigError:
        return False
    return True


@functools.cache
def supported() -> list[Combination]:
    """Every combination with up to two extensions that no part refuses, under the default options."""
    twos = [pair for pair in itertools.combinations(EXTENSIONS, 2) if not _exclusive(*pair)]
    examples, found = {name: make() for name, (_, make) in EXTENSIONS.items()}, []
    for name, (actions, space) in itertools.product(ALGORITHMS, ACTIONS.items()):
        algorithm: Algorithm = getattr(lightning_rl, name)()
        served = Spaces(Layout(spaces.Box(-1, 1, (2,))), Layout(space), actions == "masked")
        if algorithm.refusal(served):
            continue
        algorithm.build(served)
        own = dict(algorithm.extensions)
        for chosen in [(), *zip(EXTENSIONS), *twos]:
            algorithm.extensions.clear()
            algorithm.extensions.update(own | {key: examples[key] for key in chosen})
            if not any(key in own or examples[key].refusal(algorithm) for key in chosen):
                collectors = (key for key, collector in COLLECTORS.items() if _collects(algorithm, collector))
                found += [Combination(name, collector, actions, chosen) for collector in collectors]
    return found


@functools.cache
def verdicts() -> dict[Pair, bool]:
    """For each cell of the table, whether some supported combination holds both its row and its column."""
    working = {pair for combination in supported() for pair in combination.pairs}
    cells = itertools.product([*ALGORITHMS, *EXTENSIONS], [*COLLECTORS, *ACTIONS, *EXTENSIONS])
    return {frozenset(cell): frozenset(cell) in working for cell in cells if not _exclusive(*cell)}


def table() -> str:
    """In Markdown. Neighbouring rows or columns that agree are joined."""
    rows, columns = [*ALGORITHMS, *EXTENSIONS], [*COLLECTORS, *ACTIONS, *EXTENSIONS]

    def mark(row: str, column: str) -> str:
        return {True: "✓", False: "✗", None: ""}[verdicts().get(frozenset([row, column]))]

    def join(kinds: Iterable[Iterable[str]], others: list[str]) -> list[list[str]]:
        runs = (itertools.groupby(kind, lambda name: [mark(name, x) for x in others]) for kind in kinds)
        return [list(names) for run in runs for _, names in run]

    across, down = join([COLLECTORS, ACTIONS, EXTENSIONS], rows), join([ALGORITHMS, EXTENSIONS], columns)
    lines = [["", *map(", ".join, across)], ["---", *[":-:"] * len(across)]]
    lines += [[", ".join(names), *(mark(names[0], column[0]) for column in across)] for names in down]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)
