"""Soft actor-critic with a learned temperature (Haarnoja et al., arXiv 1812.05905)."""

import math
from collections.abc import Sequence
from typing import Annotated, Any

import torch
from torch import Tensor, nn

from lightning_rl.config.schema import Count, Positive, Proportion, UsedWith, between, check_options
from lightning_rl.core.actor_critic import ActorCritic
from lightning_rl.core.adam import Adam
from lightning_rl.core.algorithm import Metrics
from lightning_rl.core.batches import Needs, ReplayNeeds, Transitions
from lightning_rl.core.compiling import Payoff
from lightning_rl.functional.distributions import squashed_gaussian
from lightning_rl.functional.losses import td_target
from lightning_rl.networks.mlp import Activation, Critics, follow, frozen_copy
from lightning_rl.policies.noisy import squashing_refusal
from lightning_rl.policies.squashed_gaussian import SquashedGaussianPolicy
from lightning_rl.spaces import Spaces

MIN_REWARD_MAGNITUDE = 1e-3


class SAC(ActorCritic):
    """Soft actor-critic, for continuous actions with finite bounds.

    Args:
        lr: Adam's learning rate, for the actor, the critics and the temperature.
        gamma: The discount.
        tau: How far the target critics move per update.
        batch_size: Transitions per update.
        n_step: Rewards summed before bootstrapping.
        temperature: The entropy's weight, or its first value when learned.
        auto_temperature: Learn the temperature that keeps the entropy at its target.
        target_entropy: Default: minus the number of action dimensions.
        reward_scale: Multiplies rewards in the critics' targets.
        auto_reward_scale: Also divide them by a running mean of each batch's largest magnitude.
        noise_correlation: The correlation of successive exploration noise, for tasks that need momentum.
        hidden: Layer widths of the actor and of each critic.
        activation: The layers' activation.
    """

    fixed_options = ActorCritic.fixed_options | {"temperature", "auto_temperature", "noise_correlation"}
    compiling_pays = Payoff(cost=50, per_update=3e-3)
    policy: SquashedGaussianPolicy
    reward_magnitude: Tensor

    def __init__(
        self,
        lr: Positive = 3e-4,
        gamma: Proportion = 0.99,
        tau: Annotated[Positive, between(0, 1)] = 0.005,
        batch_size: Count = 256,
        n_step: Count = 1,
        temperature: Positive = 1.0,
        auto_temperature: bool = True,
        target_entropy: Annotated[float | None, UsedWith("auto_temperature", True)] = None,
        reward_scale: Positive = 1.0,
        auto_reward_scale: bool = False,
        noise_correlation: Proportion = 0.0,
        hidden: Sequence[Count] = (256, 256),
        activation: Activation = "relu",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_options(SAC, "model", locals())
        self.needs = Needs(num_envs=1, round_steps=1, replay=ReplayNeeds(batch_size, gamma, n_step))
        self.lr, self.tau, self.target_entropy = lr, tau, target_entropy
        self.reward_scale, self.auto_reward_scale = reward_scale, auto_reward_scale
        self.hidden, self.activation = hidden, activation
        self.policy_options["noise_correlation"] = noise_correlation
        if auto_temperature:
            self.log_alpha = nn.Parameter(torch.tensor(math.log(temperature)))
        else:  # Not saved, or a warm start would overwrite the option.
            self.register_buffer("log_alpha", torch.tensor(math.log(temperature)), persistent=False)
        self.register_buffer("reward_magnitude", torch.tensor(1.0))

    @classmethod
    def refusal(cls, spaces: Spaces) -> str | None:
        return squashing_refusal(spaces)

    def build(self, spaces: Spaces) -> None:
        self.policy = SquashedGaussianPolicy(spaces, self.hidden, self.activation, **self.policy_options)
        self.build_critic_input(spaces)
        self.critics = self._new_critics()
        self.target_encoder, self.target_critics = (
            frozen_copy(self.valuing.encoder),
            frozen_copy(self.critics),
        )
        self.entropy_goal = float(-spaces.continuous if self.target_entropy is None else self.target_entropy)

    def _new_critics(self) -> Critics:
        inputs = self.valuing.features + self.policy.spaces.continuous
        return Critics(2, inputs, self.critic_widths(self.hidden), self.activation)

    def reset_critic(self) -> None:
        self.restart(self.critics, self._new_critics())
        follow(self.target_critics, self.critics, 1.0)

    def configure_optimizers(self) -> Any:
        self.critic_optimizer = Adam(
            [*self.valuing.encoder.parameters(), *self.critics.parameters()], self.lr
        )
        acting = [*self.policy.head.parameters(), self.log_alpha, *self.actor_encoder_parameters()]
        self.actor_optimizer = Adam(acting, self.lr)
        return [self.critic_optimizer, self.actor_optimizer]

    def update(self, batch: Transitions) -> None:
        self.learn(self.step, batch)

    def step(self, batch: Transitions) -> Metrics:
        policy, valuing, alpha = self.policy, self.valuing, self.log_alpha.detach().exp()
        with torch.no_grad():
            inputs = valuing.preprocess(batch.next_obs)
            next_features = policy.encoder(inputs) if valuing is policy else policy.encode(batch.next_obs)
            next_action, next_log_prob = self.sample(next_features)
            next_q = self.target_critics(self.target_encoder(inputs), next_action).amin(0)
            target = td_target(self.scale(batch.reward), batch.discount, next_q - alpha * next_log_prob)

        features = valuing.encode(batch.obs)
        q = self.critics(features, batch.action)
        critic_loss = self.minimize(0.5 * (q - target).square().mean(1).sum(), self.critic_optimizer)

        features = features.detach()
        action, log_prob = self.sample(self.actor_features(batch.obs, features))
        actor_loss = (alpha * log_prob - self.critics(features, action).amin(0)).mean()
        entropy = -log_prob.detach().mean()
        temperature_loss = self.log_alpha * (entropy - self.entropy_goal)
        self.minimize(actor_loss + temperature_loss, self.actor_optimizer)

        follow(self.target_critics, self.critics, self.tau)
        follow(self.target_encoder, valuing.encoder, self.tau)
        return {
            "loss/critic": critic_loss,
            "loss/actor": actor_loss.detach(),
            "train/entropy": entropy,
            "train/temperature": alpha,
            "train/q": q.detach().mean(),
        }

    def sample(self, features: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = self.policy.gaussian(features)
        return squashed_gaussian(mean, log_std, torch.randn(mean.shape, device=mean.device))

    def scale(self, reward: Tensor) -> Tensor:
        if not self.auto_reward_scale:
            return self.reward_scale * reward
        moved = 0.999 * self.reward_magnitude + 0.001 * self.clock.ranks.mean(reward.abs().max())
        # Floored, or a long run of zero rewards would blow up the first real one.
        self.reward_magnitude.copy_(moved.clamp(min=MIN_REWARD_MAGNITUDE))
        return self.reward_scale * reward / self.reward_magnitude
