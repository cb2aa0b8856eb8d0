"""Soft actor-critic with a learned temperature (Haarnoja et al., arXiv 1812.05905).

Choices follow Christodoulou (arXiv 1910.07207). The critics' options are those of REDQ (Chen et al., arXiv
2101.05982) and DroQ (Hiraoka et al., arXiv 2110.02034).
"""

import math
from collections.abc import Sequence
from typing import Annotated, Any

import torch
from torch import Tensor

from lightning_rl.algorithms.soft import SoftActorCritic, Tried
from lightning_rl.config.schema import (
    Count,
    Positive,
    Proportion,
    UsedWith,
    between,
    check_options,
    note_unused,
)
from lightning_rl.core.algorithm import Metrics
from lightning_rl.core.batches import ReplayNeeds, Transitions
from lightning_rl.functional.distributions import joint_index, joint_log_probs, squashed_gaussian
from lightning_rl.functional.losses import td_target
from lightning_rl.functional.tensors import Observation
from lightning_rl.networks.mlp import Activation, Critics, follow, frozen_copy
from lightning_rl.policies.greedy import combinations_refusal
from lightning_rl.policies.noisy import bounds_refusal
from lightning_rl.policies.squashed_gaussian import SquashedGaussianPolicy
from lightning_rl.spaces import MASK, Spaces

MIN_REWARD_MAGNITUDE = 1e-3
CHOICE_ENTROPY = 0.89


class SAC(SoftActorCritic):
    """Soft actor-critic, for continuous actions with finite bounds, discrete actions, or both at once.

    Args:
        lr: Adam's learning rate, for the actor, the critics and the temperature.
        gamma: The discount factor γ.
        tau: The target critics move this fraction of the way to the critics in each update (Polyak
            averaging).
        batch_size: The number of transitions in each update.
        n_step: The number of rewards that are summed before the target bootstraps (n-step returns).
        temperature: The weight α of the entropy term, or its initial value if it is learned.
        auto_temperature: Learn the temperature so that the policy's entropy stays at its target.
        target_entropy: The target entropy of the continuous actions. Default: minus the number of continuous
            action dimensions.
        reward_scale: The factor by which rewards are multiplied in the critics' targets.
        auto_reward_scale: Also divide those rewards by a running mean of the largest absolute reward in each
            batch.
        noise_correlation: The correlation between the exploration noise of successive steps, in the warm-up
            too. Raise it for tasks that need momentum.
        hidden: The widths of the hidden layers of the actor and of each critic.
        activation: The activation function of the hidden layers.
        choice_entropy: The target entropy of the discrete actions, as a fraction of the largest entropy that
            the allowed actions can have.
        critic_count: The number of critics. With more than two, SAC's targets take the minimum of a random
            pair, and its actor maximises the mean of all, as in REDQ.
        layer_norm: Put a LayerNorm in each of the critics' hidden layers.
        dropout: The dropout rate in the critics' hidden layers.
        policy_delay: The number of critic updates for each update of the actor.
    """

    fixed_options = SoftActorCritic.fixed_options | {"noise_correlation", "critic_count", "layer_norm"}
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
        choice_entropy: Annotated[
            float, between(0, 0.99), UsedWith("auto_temperature", True)
        ] = CHOICE_ENTROPY,
        critic_count: Annotated[int, between(1, 64)] = 2,
        layer_norm: bool = False,
        dropout: Annotated[float, between(0, 0.9)] = 0.0,
        policy_delay: Count = 1,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_options(SAC, "model", locals())
        self._set_up(ReplayNeeds(batch_size, gamma, n_step), lr, policy_delay, temperature, auto_temperature)
        self.tau, self.target_entropy, self.choice_entropy = tau, target_entropy, choice_entropy
        self.reward_scale, self.auto_reward_scale = reward_scale, auto_reward_scale
        self.hidden, self.activation, self._critic_count = hidden, activation, critic_count
        self._regularised: dict[str, Any] = {"layer_norm": layer_norm, "dropout": dropout}
        self.policy_options["noise_correlation"] = noise_correlation
        self.register_buffer("reward_magnitude", torch.tensor(1.0))

    @classmethod
    def refusal(cls, spaces: Spaces) -> str | None:
        return bounds_refusal(spaces) or combinations_refusal(spaces)

    def build(self, spaces: Spaces) -> None:
        self.policy = SquashedGaussianPolicy(spaces, self.hidden, self.activation, **self.policy_options)
        self.build_critic_input(spaces)
        self.critics = self._new_critics()
        self.target_encoder, self.target_critics = (
            frozen_copy(self.valuing.encoder),
            frozen_copy(self.critics),
        )
        self.entropy_goal = float(-spaces.continuous if self.target_entropy is None else self.target_entropy)
        if not spaces.choices:
            note_unused(SAC, "model", "with no discrete action", choice_entropy=self.choice_entropy)
        elif not spaces.continuous:
            unused = {
                "target_entropy": self.target_entropy,
                "noise_correlation": self.policy.options["noise_correlation"],
            }
            note_unused(SAC, "model", "on discrete actions, which go by --model.choice_entropy", **unused)
        else:
            # One each, or the numbers could meet the whole target while the choices stop exploring.
            self.log_alpha.data = self.log_alpha.data.expand(2).clone()

    def _new_critics(self) -> Critics:
        sizes = self.valuing.features + self.policy.size, self.critic_widths(self.hidden)
        return Critics(
            self._critic_count, *sizes, self.activation, outputs=self._critic_outputs(), **self._regularised
        )

    def _critic_outputs(self) -> int | None:
        """A value for each combination of choices."""
        return math.prod(choices) if (choices := self.policy.spaces.choices) else None

    def reset_critic(self) -> None:
        self.restart(self.critics, self._new_critics())
        follow(self.target_critics, self.critics, 1.0)

    def _improve_critics(self, batch: Transitions) -> tuple[Metrics, Tensor]:
        policy, valuing = self.policy, self.valuing
        with torch.no_grad():
            inputs = valuing.preprocess(batch.next_obs)
            seen = policy.encoder(inputs) if valuing is policy else policy.encode(batch.next_obs)
            target = self._target(batch, self.target_encoder(inputs), self._try(seen, batch.next_obs))
        features = valuing.encode(batch.obs)
        q = self.critics(features, batch.action[:, : policy.size])
        if choices := policy.spaces.choices:
            taken = joint_index(batch.action[:, policy.size :], choices)
            q = q.gather(-1, taken.expand(len(q), -1, -1)).squeeze(-1)
        loss = self.minimize(self._critic_loss(q, target), self.critic_optimizer)
        follow(self.target_critics, self.critics, self.tau)
        follow(self.target_encoder, valuing.encoder, self.tau)
        return {"loss/critic": loss, "train/q": q.detach().mean()}, features

    def _target(self, batch: Transitions, next_features: Tensor, tried: Tried) -> Tensor:
        inputs = [next_features, tried.numbers]
        if self._critic_count > 2:
            inputs.append(torch.rand(self._critic_count, device=next_features.device).argsort()[:2])
        next_q = _expected(self.target_critics(*inputs).amin(0), tried)
        return td_target(self.scale(batch.reward), batch.discount, next_q + self._bonus(tried))

    def _critic_loss(self, q: Tensor, target: Tensor) -> Tensor:
        return 0.5 * (q - target).square().mean(1).sum()

    def _value(self, features: Tensor, tried: Tried) -> Tensor:
        q = self.critics(features, tried.numbers)
        return _expected(q.mean(0) if self._critic_count > 2 else q.amin(0), tried)

    def _try(self, features: Tensor, obs: Observation, learning: bool = False) -> Tried:
        policy, numbers, entropies, chances = self.policy, features[:, :0], [], None
        if policy.size:
            numbers, log_prob = self.sample(features)
            entropies.append(-log_prob)
        if choices := policy.spaces.choices:
            log_chances = joint_log_probs(policy.logits(features, obs), choices)
            chances = log_chances.exp()
            entropies.append(-(chances * log_chances).sum(-1))
        return Tried(numbers, torch.stack(entropies, -1), chances)

    def _entropy_goals(self, obs: Observation) -> Tensor | float:
        if not (choices := (spaces := self.policy.spaces).choices):
            return self.entropy_goal
        if spaces.masked:
            allowed = torch.stack([part.sum(-1) for part in obs[MASK].split(choices, -1)])
            most = allowed.clamp(min=1).log().sum(0).mean()
        else:
            most = self.log_alpha.new_full((), math.log(math.prod(choices)))
        goal = self.choice_entropy * most
        return torch.stack([torch.full_like(goal, self.entropy_goal), goal]) if spaces.continuous else goal

    def sample(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The action's numbers, and their log probability."""
        mean, log_std = self.policy.gaussian(features)
        return squashed_gaussian(mean, log_std, torch.randn(mean.shape, device=mean.device))

    def scale(self, reward: Tensor) -> Tensor:
        if not self.auto_reward_scale:
            return self.reward_scale * reward
        moved = 0.999 * self.reward_magnitude + 0.001 * self.clock.ranks.mean(reward.abs().max())
        # Floored, or a long run of zero rewards would blow up the first real one.
        self.reward_magnitude.copy_(moved.clamp(min=MIN_REWARD_MAGNITUDE))
        return self.reward_scale * reward / self.reward_magnitude


def _expected(q: Tensor, tried: Tried) -> Tensor:
    """Over the choices, exactly."""
    return q if tried.chances is None else (tried.chances * q).sum(-1)
