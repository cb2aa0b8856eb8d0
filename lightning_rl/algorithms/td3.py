"""Twin delayed deep deterministic policy gradient (Fujimoto et al., arXiv 1802.09477)."""

from collections.abc import Sequence
from typing import Annotated, Any

import torch

from lightning_rl.config.schema import Count, NonNegative, Positive, Proportion, between, check_options
from lightning_rl.core.actor_critic import ActorCritic
from lightning_rl.core.adam import Adam
from lightning_rl.core.algorithm import Metrics
from lightning_rl.core.batches import Needs, ReplayNeeds, Transitions
from lightning_rl.core.compiling import Payoff
from lightning_rl.functional.losses import td_target
from lightning_rl.networks.mlp import Activation, Critics, follow, frozen_copy
from lightning_rl.policies.deterministic import DeterministicPolicy
from lightning_rl.policies.noisy import squashing_refusal
from lightning_rl.spaces import Spaces


class TD3(ActorCritic):
    """Twin delayed DDPG, for continuous actions with finite bounds.

    All noise is in units where the action bounds are ±1.

    Args:
        lr: Adam's learning rate, for the actor and the critics.
        gamma: The discount factor γ.
        tau: The target networks move this fraction of the way to the trained ones at each update of the actor
            (Polyak averaging).
        batch_size: The number of transitions in each update.
        n_step: The number of rewards that are summed before the target bootstraps (n-step returns).
        policy_delay: The number of critic updates for each update of the actor.
        exploration_noise: The standard deviation of the Gaussian noise on the actions taken in training.
        noise_correlation: The correlation between the exploration noise of successive steps, in the warm-up
            too. Raise it for tasks that need momentum.
        target_noise: The standard deviation of the smoothing noise on the target policy's actions.
        target_noise_clip: The smoothing noise is clipped to plus or minus this.
        hidden: The widths of the hidden layers of the actor and of each critic.
        activation: The activation function of the hidden layers.
    """

    fixed_options = ActorCritic.fixed_options | {"noise_correlation"}
    compiling_pays = Payoff(cost=50, per_update=2e-3)
    policy: DeterministicPolicy

    def __init__(
        self,
        lr: Positive = 1e-3,
        gamma: Proportion = 0.99,
        tau: Annotated[Positive, between(0, 1)] = 0.005,
        batch_size: Count = 256,
        n_step: Count = 1,
        policy_delay: Count = 2,
        exploration_noise: NonNegative = 0.1,
        noise_correlation: Proportion = 0.0,
        target_noise: NonNegative = 0.2,
        target_noise_clip: NonNegative = 0.5,
        hidden: Sequence[Count] = (256, 256),
        activation: Activation = "relu",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_options(TD3, "model", locals())
        replay = ReplayNeeds(batch_size, gamma, n_step, warmup_steps=1000)
        self.needs = Needs(num_envs=1, round_steps=1, replay=replay)
        self.lr, self.tau, self.policy_delay = lr, tau, policy_delay
        self.target_noise, self.target_noise_clip = target_noise, target_noise_clip
        self.hidden, self.activation = hidden, activation
        self.policy_options |= {
            "exploration_noise": exploration_noise,
            "noise_correlation": noise_correlation,
        }

    @classmethod
    def refusal(cls, spaces: Spaces) -> str | None:
        return squashing_refusal(spaces)

    def build(self, spaces: Spaces) -> None:
        self.policy = DeterministicPolicy(spaces, self.hidden, self.activation, **self.policy_options)
        self.build_critic_input(spaces)
        inputs = self.valuing.features + spaces.continuous
        self.critics = Critics(2, inputs, self.critic_widths(self.hidden), self.activation)
        self.target_encoder = frozen_copy(self.valuing.encoder)
        self.target_actor_encoder = None if self.critic_input is None else frozen_copy(self.policy.encoder)
        self.target_actor, self.target_critics = frozen_copy(self.policy.head), frozen_copy(self.critics)

    def configure_optimizers(self) -> Any:
        self.critic_optimizer = Adam(
            [*self.valuing.encoder.parameters(), *self.critics.parameters()], self.lr
        )
        self.actor_optimizer = Adam(
            [*self.policy.head.parameters(), *self.actor_encoder_parameters()], self.lr
        )
        return [self.critic_optimizer, self.actor_optimizer]

    def update(self, batch: Transitions) -> None:
        self.learn(self.step, batch, (self.clock.updates + 1) % self.policy_delay == 0)

    def step(self, batch: Transitions, with_actor: bool) -> Metrics:
        policy, valuing = self.policy, self.valuing
        with torch.no_grad():
            seen = next_features = self.target_encoder(valuing.preprocess(batch.next_obs))
            if self.target_actor_encoder is not None:
                seen = self.target_actor_encoder(policy.preprocess(batch.next_obs))
            noise = self.target_noise * torch.randn(batch.action.shape, device=batch.action.device)
            noise = noise.clamp(-self.target_noise_clip, self.target_noise_clip)
            next_action = (self.target_actor(seen).tanh() + noise).clamp(-1, 1)
            next_q = self.target_critics(next_features, next_action).amin(0)
            target = td_target(batch.reward, batch.discount, next_q)

        features = valuing.encode(batch.obs)
        q = self.critics(features, batch.action)
        critic_loss = self.minimize((q - target).square().mean(1).sum(), self.critic_optimizer)
        results = {"loss/critic": critic_loss, "train/q": q.detach().mean()}

        if with_actor:
            action = policy.head(self.actor_features(batch.obs, features)).tanh()
            actor_loss = -self.critics(features.detach(), action, only=1).mean()
            results["loss/actor"] = self.minimize(actor_loss, self.actor_optimizer)
            follow(self.target_actor, policy.head, self.tau)
            follow(self.target_critics, self.critics, self.tau)
            follow(self.target_encoder, valuing.encoder, self.tau)
            if self.target_actor_encoder is not None:
                follow(self.target_actor_encoder, policy.encoder, self.tau)
        return results
