"""Policy gradient with a learned baseline (REINFORCE; Williams, 1992)."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from lightning_rl.algorithms.advantages import estimate_advantages
from lightning_rl.config.schema import Count, NonNegative, Positive, Proportion, Repeats, check_options
from lightning_rl.core.actor_critic import ActorCritic
from lightning_rl.core.adam import Adam
from lightning_rl.core.algorithm import Metrics
from lightning_rl.core.batches import Needs, Rollout
from lightning_rl.functional.losses import standardize, weighted_mean
from lightning_rl.functional.tensors import Observation, merge_steps
from lightning_rl.networks.mlp import MLP, Activation
from lightning_rl.networks.normalizers import RewardScaler
from lightning_rl.policies.stochastic import StochasticPolicy
from lightning_rl.spaces import Spaces


class PolicyGradient(ActorCritic):
    """The plain policy gradient (REINFORCE) with a learned baseline V, for any action space.

    Each rollout gets one gradient step on −log π · (return − V), and then several on V.

    Args:
        lr: The policy's learning rate.
        value_lr: The baseline's learning rate.
        value_steps: The number of regression steps on the baseline for each rollout.
        gamma: The discount factor γ.
        entropy_coef: The weight of the entropy bonus.
        normalize_advantages: Standardise the advantages, return − V, over the rollout.
        normalize_rewards: Divide rewards by the running standard deviation of the discounted return.
        hidden: The widths of the hidden layers of the policy and of the baseline.
        activation: The activation function of the hidden layers.
        normalize_observations: Standardise Box observations, except images, by their running mean and
            standard deviation.
    """

    fixed_options = ActorCritic.fixed_options | {"normalize_rewards"}
    policy: StochasticPolicy

    def __init__(
        self,
        lr: Positive = 3e-3,
        value_lr: Positive = 3e-3,
        value_steps: Repeats = 10,
        gamma: Proportion = 0.99,
        entropy_coef: NonNegative = 0.0,
        normalize_advantages: bool = True,
        normalize_rewards: bool = True,
        hidden: Sequence[Count] = (64, 64),
        activation: Activation = "tanh",
        normalize_observations: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(normalize_observations=normalize_observations, **kwargs)
        check_options(PolicyGradient, "model", locals())
        self.needs = Needs(num_envs=8, round_steps=1024, corrects_lag=True)
        self.lr, self.value_lr, self.value_steps = lr, value_lr, value_steps
        self.gamma, self.entropy_coef = gamma, entropy_coef
        self.normalize_advantages = normalize_advantages
        self.hidden, self.activation = hidden, activation
        self.reward_scaler = RewardScaler(gamma) if normalize_rewards else None

    def build(self, spaces: Spaces) -> None:
        self.policy = StochasticPolicy(spaces, self.hidden, self.activation, **self.policy_options)
        self.build_critic_input(spaces)
        sizes = [self.valuing.features, *self.critic_widths(self.hidden), 1]
        self.critic = MLP(sizes, self.activation, output_gain=1.0)

    def configure_optimizers(self) -> Any:
        self.policy_optimizer = Adam(self.policy.parameters(), self.lr)
        own = [] if self.critic_input is None else self.critic_input.parameters()
        self.value_optimizer = Adam([*self.critic.parameters(), *own], self.value_lr)
        return [self.policy_optimizer, self.value_optimizer]

    def _updates_per_rollout(self, steps: int) -> tuple[int, int]:
        return 1 + self.value_steps, steps

    def update(self, batch: Rollout) -> None:
        # With λ = 1 the advantage is return − V, the return being completed by V where an episode was cut.
        scaler, ranks = self.reward_scaler, self.clock.ranks
        estimate = estimate_advantages(
            batch,
            self.policy,
            self.critic,
            self.gamma,
            1.0,
            scaler=scaler,
            ranks=ranks,
            critic_input=self.critic_input,
        )
        obs = merge_steps(estimate.obs)
        advantage, weight = estimate.advantage.flatten(), batch.valid.flatten().float()
        if self.normalize_advantages:
            advantage = standardize(advantage, weight)
        if estimate.importance is not None:
            advantage = advantage * estimate.importance.flatten()
        self.learn(self.policy_step, obs, batch.action.flatten(0, 1), advantage, weight)
        inputs = estimate.seen.features.flatten(0, 1) if self.critic_input is None else obs
        for _ in range(self.value_steps):
            self.learn(self.value_step, inputs, estimate.target.flatten(), weight)

    def policy_step(self, obs: Observation, action: Tensor, advantage: Tensor, weight: Tensor) -> Metrics:
        pi = self.policy.distribution(self.policy.encode(obs), obs)
        loss = weighted_mean(-pi.log_prob(action) * advantage, weight)
        entropy = weighted_mean(pi.entropy(), weight)
        self.minimize(loss - self.entropy_coef * entropy, self.policy_optimizer)
        return {"loss/policy": loss.detach(), "train/entropy": entropy.detach()}

    def value_step(self, inputs: Any, target: Tensor, weight: Tensor) -> Metrics:
        """`inputs` are the policy's features, or observations for a baseline with its own encoder."""
        features = inputs if self.critic_input is None else self.critic_input.encode(inputs)
        loss = weighted_mean((self.critic(features)[..., 0] - target).square(), weight)
        return {"loss/value": self.minimize(loss, self.value_optimizer)}
