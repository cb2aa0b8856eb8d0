"""More instances of an algorithm, each of which learns one more policy in the same rounds."""

from collections.abc import Sequence
from functools import partial
from typing import Any, cast

from lightning.pytorch import LightningModule
from torch.optim import Optimizer

from lightning_rl.core.algorithm import Algorithm
from lightning_rl.core.batches import Round
from lightning_rl.errors import ConfigError


def new_partner(leader: Algorithm) -> Algorithm:
    """With the leader's options, and no networks yet."""
    try:
        return type(leader)(**leader.hparams)
    except TypeError as error:
        raise ConfigError(
            f"Each further policy needs a {type(leader).__name__} that is made from its hparams: {error}"
        ) from error


def optimizers_of(partner: Algorithm) -> Sequence[Optimizer]:
    made = partner.configure_optimizers()
    listed = list(made) if isinstance(made, list | tuple) else [made]
    if not all(isinstance(optimizer, Optimizer) for optimizer in listed):
        raise ConfigError(
            "With several learning policies, configure_optimizers must return only optimisers. For a "
            "schedule, use --model.lr_schedule."
        )
    # Lightning's would be the leader's.
    cast(Any, partner).optimizers = partial(_given, listed[0] if len(listed) == 1 else listed)
    return cast(list[Optimizer], listed)


def _given(value: Any, *args: object, **kwargs: object) -> Any:
    return value


def follow(partner: Algorithm, leader: Algorithm, prefix: str) -> None:
    """Once training starts: share the leader's run, and log under `prefix`."""
    LightningModule.trainer.fset(partner, leader.trainer)  # type: ignore[attr-defined]
    partner.clock, partner.meter, partner.compile_update = leader.clock, leader.meter, leader.compile_update
    cast(Any, partner).log = partial(_log, leader, prefix)
    partner.start_as_partner(leader)


def learn(learner: Algorithm, batch: Round, progress: float, prefix: str) -> None:
    """The leader's or a partner's updates, with their metrics under `prefix`."""
    with learner.meter.under(prefix):
        learner.learn_from_round(batch, progress)


def _log(leader: Algorithm, prefix: str, name: str, *args: Any, **options: Any) -> None:
    leader.log(prefix + name, *args, **options)
