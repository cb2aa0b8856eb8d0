"""The distance and locomotion networks, each trained alone."""

from typing import Any

from lightning_rl.algorithms.random import RandomPlay
from lightning_rl.config.schema import as_section
from lightning_rl.features.navigation.learners import DistanceLearner, LocomotionLearner, TrajectoryLearner
from lightning_rl.spaces import Spaces


class _Alone(RandomPlay):
    def build(self, spaces: Spaces) -> None:
        super().build(spaces)
        for learner in self.extensions.values():
            if isinstance(learner, TrajectoryLearner):
                learner.make_network(spaces)  # Now, so that `load_from_checkpoint` gets it too.


class Distance(_Alone):
    """Acts at random, and trains a network that tells whether two observations are few steps apart.

    Args:
        repeat: Repeat each random action for a number of steps that is drawn uniformly from 1 to this.
    """

    fixed_options = RandomPlay.fixed_options | DistanceLearner.fixed_options

    def __init__(self, repeat: int = 1, **kwargs: Any) -> None:
        super().__init__(repeat, kwargs)
        with as_section("distance", "model"):
            self.extensions["distance"] = DistanceLearner(**kwargs)


class Locomotion(_Alone):
    """Acts at random, and trains a network that predicts the action which leads to a nearby observation.

    Args:
        repeat: Repeat each random action for a number of steps that is drawn uniformly from 1 to this.
    """

    fixed_options = RandomPlay.fixed_options | LocomotionLearner.fixed_options

    def __init__(self, repeat: int = 1, **kwargs: Any) -> None:
        super().__init__(repeat, kwargs)
        with as_section("locomotion", "model"):
            self.extensions["locomotion"] = LocomotionLearner(**kwargs)
