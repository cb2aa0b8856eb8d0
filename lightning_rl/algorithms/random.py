"""The baseline that learns nothing."""

from typing import Any

from lightning_rl.core.algorithm import Algorithm
from lightning_rl.core.batches import Needs, Rollout
from lightning_rl.errors import at_least
from lightning_rl.features.navigation.learners import TrajectoryLearner
from lightning_rl.policies.random import RandomPolicy
from lightning_rl.spaces import Spaces


class RandomPlay(Algorithm):
    """The base of algorithms that act at random. Only their extensions learn."""

    fixed_options = frozenset({"repeat"})

    def __init__(self, repeat: int, options: dict[str, Any]) -> None:
        super().__init__()
        at_least(1, "model", repeat=repeat)
        self.needs, self.repeat = Needs(num_envs=8, round_steps=1024, corrects_lag=True), repeat
        # The base's options are about networks that this has none of.
        self.hparams.clear()
        self.hparams.update(options | {"repeat": repeat})

    def build(self, spaces: Spaces) -> None:
        self.policy = RandomPolicy(spaces, self.repeat)
        for learner in self._learners():
            learner.make_network(spaces)  # Now, so that `load_from_checkpoint` gets it too.

    def _learners(self) -> list[TrajectoryLearner]:
        return [part for part in self.extensions.values() if isinstance(part, TrajectoryLearner)]

    def configure_optimizers(self) -> Any:
        return []

    def update(self, batch: Rollout) -> None:
        """Extensions learn in their own hooks."""

    def _observe(self, rollout: Rollout) -> None:
        super()._observe(rollout)
        self.clock.updates = sum(learner.updates for learner in self._learners())


class RandomAgent(RandomPlay):
    """Uniformly random valid actions.

    Args:
        repeat: Hold each action for up to this many steps, drawn evenly, which travels further.
    """

    def __init__(self, repeat: int = 1) -> None:
        super().__init__(repeat, {})
