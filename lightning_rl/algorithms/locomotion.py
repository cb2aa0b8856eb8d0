"""The locomotion network, trained alone."""

from typing import Any

from lightning_rl.algorithms.random import RandomPlay
from lightning_rl.errors import as_section
from lightning_rl.extensions.reachability import LocomotionLearner


class Locomotion(RandomPlay):
    """Trains a locomotion network on random play.

    Args:
        repeat: Hold each action for up to this many steps, drawn evenly.
    """

    fixed_options = RandomPlay.fixed_options | LocomotionLearner.fixed_options

    def __init__(self, repeat: int = 1, **kwargs: Any) -> None:
        super().__init__(repeat, kwargs)
        with as_section("locomotion", "model"):
            self.extensions["locomotion"] = LocomotionLearner(**kwargs)
