"""Advantage-weighted actor-critic (Nair et al., arXiv 2006.09359)."""

from collections.abc import Sequence
from typing import Annotated, Any

import torch
from torch import Tensor

from lightning_rl.config.schema import Count, Positive, Proportion, between, check_options
from lightning_rl.core.actor_critic import ActorCritic
from lightning_rl.core.adam import Adam
from lightning_rl.core.algorithm import Metrics
from lightning_rl.core.batches import Needs, ReplayNeeds, Transitions
from lightning_rl.functional.losses import td_target
from lightning_rl.networks.action_values import ActionValues
from lightning_rl.networks.mlp import Activation
from lightning_rl.policies.stochastic import StochasticPolicy
from lightning_rl.spaces import Spaces


def awac_losses(
    policy: StochasticPolicy,
    critics: ActionValues,
    batch: Transitions,
    features: Tensor,
    next_features: Tensor,
    beta: float,
    of_actor: tuple[Tensor, Tensor] | None = None,
) -> Metrics:
    """The critics evaluate the policy, and the policy clones the data, weighted by softmax(A / β).

    Only the critics' loss reaches `features`: the actor's gradient is known to damage an encoder. An actor
    with its own gives its features and next features as `of_actor`.
    """
    q = critics(features, batch.action)
    seen, next_seen = of_actor or (features.detach(), next_features)
    pi = policy.distribution(seen, batch.obs)
    with torch.no_grad():
        next_action = policy.distribution(next_seen, batch.next_obs).sample()
        target = td_target(batch.reward, batch.discount, critics.target(next_features, next_action))
        advantage = q.amin(0) - critics(features, pi.sample()).amin(0)
        weight = (advantage / beta).softmax(0)
    return {
        "critic": (q - target).square().mean(),
        "actor": -(weight * pi.log_prob(batch.action)).sum(),
        "q": q.detach().mean(),
        # 1 when all weigh alike, which is cloning; near 0 when a few steps have all the weight.
        "effective_batch": 1 / (len(weight) * weight.square().sum()),
    }


class AWAC(ActorCritic):
    """Advantage-weighted actor-critic, for any action space: offline, online, or one after the other.

    Args:
        lr: Adam's learning rate, for the actor and the critics.
        gamma: The discount factor γ.
        tau: The target critics move this fraction of the way to the critics in each update (Polyak
            averaging).
        beta: The temperature β of the weights exp(advantage / β) in the actor's loss. It depends on the scale
            of the rewards, and a large value gives behaviour cloning.
        batch_size: The number of transitions in each update.
        n_step: The number of rewards that are summed before the target bootstraps (n-step returns).
        hidden: The widths of the hidden layers of the actor and of each critic.
        activation: The activation function of the hidden layers.
    """

    policy: StochasticPolicy

    def __init__(
        self,
        lr: Positive = 3e-4,
        gamma: Proportion = 0.99,
        tau: Annotated[Positive, between(0, 1)] = 0.005,
        beta: Positive = 1.0,
        batch_size: Count = 256,
        n_step: Count = 1,
        hidden: Sequence[Count] = (256, 256),
        activation: Activation = "relu",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_options(AWAC, "model", locals())
        self.needs = Needs(1, 1, ReplayNeeds(batch_size, gamma, n_step), learns_from="either")
        self.lr, self.tau, self.beta = lr, tau, beta
        self.layers = (hidden, activation)

    def build(self, spaces: Spaces) -> None:
        self.policy = StochasticPolicy(spaces, *self.layers, **self.policy_options)
        self.build_critic_input(spaces)
        hidden, activation = self.layers
        self.critics = ActionValues(spaces, self.valuing.features, self.critic_widths(hidden), activation)

    def configure_optimizers(self) -> Any:
        self.critic_optimizer = Adam(
            [*self.valuing.encoder.parameters(), *self.critics.parameters()], self.lr
        )
        self.actor_optimizer = Adam(
            [*self.policy.actor_parameters(), *self.actor_encoder_parameters()], self.lr
        )
        return [self.critic_optimizer, self.actor_optimizer]

    def update(self, batch: Transitions) -> None:
        self.learn(self.step, batch)

    def step(self, batch: Transitions) -> Metrics:
        terms = self.held_out(batch)
        metrics = {
            "loss/critic": self.minimize(terms["critic"], self.critic_optimizer),
            "loss/actor": self.minimize(terms["actor"], self.actor_optimizer),
        }
        self.critics.follow(self.tau)
        return metrics | {"train/q": terms["q"], "train/effective_batch": terms["effective_batch"]}

    def held_out(self, batch: Transitions) -> Metrics:
        with torch.no_grad():
            next_features = self.valuing.encode(batch.next_obs)
            next_seen = self.actor_features(batch.next_obs, next_features)
        features = self.valuing.encode(batch.obs)
        of_actor = self.actor_features(batch.obs, features), next_seen
        return awac_losses(self.policy, self.critics, batch, features, next_features, self.beta, of_actor)
