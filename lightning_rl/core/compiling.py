"""Whether compiling will repay its wait. Only options decide, so a seed repeats and a resume is exact."""

import inspect
from typing import TYPE_CHECKING, NamedTuple

from lightning.pytorch.callbacks import LambdaCallback

from lightning_rl.backend.compilation import has_compiler, has_hooks
from lightning_rl.core.trainer import callbacks_of

if TYPE_CHECKING:
    from lightning_rl.core.run import Run

#: What compiling takes off one call of the policy.
SECONDS_PER_ACT = 1e-4
#: A batch this large doubles what an update gains, since fusing then saves memory traffic too.
LARGE_BATCH = 2048
#: The share of its budget that a run with `--solved.at` is expected to use.
SOLVED_SHARE = 0.2
#: Their code is known to keep whatever changes in tensors, which is all that a graph follows.
KNOWN_PACKAGES = ("lightning_rl", "lightning", "torch", "torchrl")


class Payoff(NamedTuple):
    """Rough seconds on two cores: compiling with an empty cache, and what each update gains."""

    cost: float = 40.0
    per_update: float = 1e-3


class Work(NamedTuple):
    """What a whole budget holds."""

    updates: float
    #: Rows of an update's batch.
    rows: int
    #: Calls of the policy, each for all copies.
    acts: float


class Choice(NamedTuple):
    compiles: bool
    #: One line for the user.
    reason: str


def choose(run: "Run", work: Work | None, payoff: Payoff, hooks: list[str]) -> Choice:
    """For `compile="auto"`. `work` is None if the updates have no fixed size."""
    if work is None:
        return Choice(False, "Not compiling, since this run has no updates of one size.")
    saved = work.updates * payoff.per_update * (1 + work.rows / LARGE_BATCH) + work.acts * SECONDS_PER_ACT
    share = SOLVED_SHARE if run.criterion is not None and run.criterion.has_goal else 1
    if run.trial_rounds or saved * share < payoff.cost:
        early = " that may be solved early" * (share < 1)
        return _eager(f"a run of {work.updates:,.0f} updates{early} would not repay it")
    if hooks:
        return Choice(False, f"Not compiling, since a graph cannot call {hooks[0]}.")
    if own := _users_code(run):
        return _eager(f"a graph would miss any Python value that {own} changes")
    if run.algorithm.device.type != "cpu":
        return _eager("that is not chosen unasked on a GPU")
    if not has_compiler():
        return Choice(False, "Not compiling, since there is no C++ compiler. With one, this run is faster.")
    return Choice(True, f"Compiling, since a run of {work.updates:,.0f} updates will repay it.")


def _eager(reason: str) -> Choice:
    return Choice(False, f"Not compiling, since {reason}. --model.compile true compiles anyway.")


def _users_code(run: "Run") -> str | None:
    algorithm = run.algorithm
    for kind in map(type, [*algorithm.modules(), run.data, *callbacks_of(algorithm.trainer)]):
        if kind is LambdaCallback or kind.__module__.partition(".")[0] not in KNOWN_PACKAGES:
            return kind.__name__
    replaced = (name for name, value in vars(algorithm).items() if inspect.isroutine(value))
    return "a hook" if has_hooks(algorithm) else next(replaced, None)
