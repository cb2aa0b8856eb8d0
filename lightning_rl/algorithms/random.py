"""The baseline that learns nothing."""

from typing import Any

from lightning_rl.config.schema import Count, check_options
from lightning_rl.core.algorithm import Algorithm
from lightning_rl.core.batches import Needs, Rollout
from lightning_rl.policies.random import RandomPolicy
from lightning_rl.spaces import Spaces


class RandomPlay(Algorithm):
    """The base of algorithms that act at random. Only their extensions learn."""

    fixed_options = frozenset({"repeat"})

    def __init__(self, repeat: Count, options: dict[str, Any]) -> None:
        super().__init__()
        check_options(RandomPlay, "model", locals())
        self.needs, self.repeat = Needs(num_envs=8, round_steps=1024, corrects_lag=True), repeat
        # The base's options are about networks that this has none of.
        self.hparams.clear()
        self.hparams.update(options | {"repeat": repeat})

    def build(self, spaces: Spaces) -> None:
        self.policy = RandomPolicy(spaces, self.repeat)

    def configure_optimizers(self) -> Any:
        return []

    def update(self, batch: Rollout) -> None:
        """Extensions learn in their own hooks."""


class RandomAgent(RandomPlay):
    """A baseline that takes uniformly random valid actions, and learns nothing.

    Args:
        repeat: Repeat each random action for a number of steps that is drawn uniformly from 1 to this, which
            carries the agent further.
    """

    def __init__(self, repeat: int = 1) -> None:
        super().__init__(repeat, {})
