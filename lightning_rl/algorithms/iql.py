"""Implicit Q-learning (Kostrikov et al., arXiv 2110.06169)."""

import math
from collections.abc import Sequence
from typing import Annotated, Any

import torch

from lightning_rl.config.schema import Count, NonNegative, Positive, Proportion, between, check_options
from lightning_rl.core.actor_critic import ActorCritic
from lightning_rl.core.adam import Adam
from lightning_rl.core.algorithm import Metrics
from lightning_rl.core.batches import Needs, ReplayNeeds, Transitions
from lightning_rl.functional.losses import expectile_loss, td_target
from lightning_rl.networks.action_values import ActionValues
from lightning_rl.networks.mlp import MLP, Activation
from lightning_rl.policies.stochastic import StochasticPolicy
from lightning_rl.spaces import Spaces

MAX_WEIGHT = 100.0


class IQL(ActorCritic):
    """Implicit Q-learning, for any action space. It never evaluates an action that is not in the data.

    Args:
        lr: Adam's learning rate, for every network.
        gamma: The discount factor γ.
        tau: The target critics move this fraction of the way to the critics in each update (Polyak
            averaging).
        expectile: The expectile of Q that V learns. With 0.5, V is the value of the behaviour in the data;
            towards 1, it is the value of the best actions there.
        inverse_temperature: The β of the weights exp(β · advantage) in the actor's loss, which are capped at
            100. It depends on the scale of the rewards, and 0 gives behaviour cloning.
        batch_size: The number of transitions in each update.
        n_step: The number of rewards that are summed before the target bootstraps (n-step returns).
        hidden: The widths of the hidden layers of every network.
        activation: The activation function of the hidden layers.
    """

    policy: StochasticPolicy

    def __init__(
        self,
        lr: Positive = 3e-4,
        gamma: Proportion = 0.99,
        tau: Annotated[Positive, between(0, 1)] = 0.005,
        expectile: Proportion = 0.7,
        inverse_temperature: NonNegative = 3.0,
        batch_size: Count = 256,
        n_step: Count = 1,
        hidden: Sequence[Count] = (256, 256),
        activation: Activation = "relu",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_options(IQL, "model", locals())
        self.needs = Needs(1, 1, ReplayNeeds(batch_size, gamma, n_step), learns_from="either")
        self.lr, self.tau, self.expectile, self.inverse_temperature = lr, tau, expectile, inverse_temperature
        self.hidden, self.activation = hidden, activation

    def build(self, spaces: Spaces) -> None:
        self.policy = StochasticPolicy(spaces, self.hidden, self.activation, **self.policy_options)
        self.build_critic_input(spaces)
        features, hidden = self.valuing.features, self.critic_widths(self.hidden)
        self.critics = ActionValues(spaces, features, hidden, self.activation)
        self.value = MLP([features, *hidden, 1], self.activation)

    def configure_optimizers(self) -> Any:
        valuing = (self.valuing.encoder, self.critics, self.value)
        self.critic_optimizer = Adam([param for part in valuing for param in part.parameters()], self.lr)
        self.actor_optimizer = Adam(
            [*self.policy.actor_parameters(), *self.actor_encoder_parameters()], self.lr
        )
        return [self.critic_optimizer, self.actor_optimizer]

    def update(self, batch: Transitions) -> None:
        self.learn(self.step, batch)

    def step(self, batch: Transitions) -> Metrics:
        terms = self.held_out(batch)
        self.minimize(terms["value"] + terms["critic"], self.critic_optimizer)
        self.minimize(terms["actor"], self.actor_optimizer)
        self.critics.follow(self.tau)
        return {f"loss/{name}": terms[name].detach() for name in ("value", "critic", "actor")} | {
            "train/q": terms["q"]
        }

    def held_out(self, batch: Transitions) -> Metrics:
        """The three losses. Only the critics' reaches a shared encoder."""
        valuing = self.valuing
        features = valuing.encode(batch.obs)
        with torch.no_grad():
            steady = valuing.encode(batch.obs) if self._modes else features  # Without any dropout.
            slow_q = self.critics.target(steady, batch.action)
            target = td_target(
                batch.reward, batch.discount, self.value(valuing.encode(batch.next_obs)).squeeze(-1)
            )
        q = self.critics(features, batch.action)
        advantage = slow_q - self.value(features.detach()).squeeze(-1)
        weight = (self.inverse_temperature * advantage.detach()).clamp(max=math.log(MAX_WEIGHT)).exp()
        pi = self.policy.distribution(self.actor_features(batch.obs, features), batch.obs)
        return {
            "value": expectile_loss(advantage, self.expectile).mean(),
            "critic": (q - target).square().mean(),
            "actor": -(weight * pi.log_prob(batch.action)).mean(),
            "q": q.detach().mean(),
        }
