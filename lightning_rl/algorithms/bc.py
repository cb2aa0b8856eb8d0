"""Behaviour cloning: the maximum-likelihood policy of a data set."""

from collections.abc import Sequence
from typing import Any

from lightning_rl.config.schema import Count, Positive, check_options
from lightning_rl.core.adam import Adam
from lightning_rl.core.algorithm import Algorithm, Metrics
from lightning_rl.core.batches import Needs, ReplayNeeds, Transitions
from lightning_rl.networks.mlp import Activation
from lightning_rl.policies.stochastic import StochasticPolicy
from lightning_rl.spaces import Spaces


class BC(Algorithm):
    """Behaviour cloning, for any action space. It ignores rewards.

    Args:
        lr: Adam's learning rate.
        batch_size: The number of steps in each update's batch.
        hidden: The widths of the hidden layers.
        activation: The activation function of the hidden layers.
    """

    group_options = ("actor_obs",)
    policy: StochasticPolicy

    def __init__(
        self,
        lr: Positive = 1e-3,
        batch_size: Count = 256,
        hidden: Sequence[Count] = (256, 256),
        activation: Activation = "relu",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_options(BC, "model", locals())
        self.needs = Needs(1, 1, ReplayNeeds(batch_size, gamma=1.0), learns_from="dataset", rewards=False)
        self.lr, self.hidden, self.activation = lr, hidden, activation

    def build(self, spaces: Spaces) -> None:
        self.policy = StochasticPolicy(spaces, self.hidden, self.activation, **self.policy_options)

    def configure_optimizers(self) -> Any:
        self.optimizer = Adam(self.own_parameters(), self.lr)
        return self.optimizer

    def update(self, batch: Transitions) -> None:
        self.learn(self.step, batch)

    def step(self, batch: Transitions) -> Metrics:
        return {"loss/actor": self.minimize(self.held_out(batch)["loss"], self.optimizer)}

    def held_out(self, batch: Transitions) -> Metrics:
        return {"loss": -self.policy.action_distribution(batch.obs).log_prob(batch.action).mean()}
