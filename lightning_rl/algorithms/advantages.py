"""Advantages of a fresh rollout under a critic."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from lightning_rl.backend.ranks import ALONE, Ranks
from lightning_rl.core.batches import Rollout
from lightning_rl.core.perception import Perception
from lightning_rl.functional.distributions import MixedDistribution
from lightning_rl.functional.returns import gae
from lightning_rl.functional.tensors import Observation
from lightning_rl.networks.normalizers import RewardScaler
from lightning_rl.policies.stochastic import Encoded, StochasticPolicy

#: The most that a step from an older policy can count in the policy's loss.
MAX_IMPORTANCE = 2.0


class Advantages(NamedTuple):
    """Under the present policy and critic, as [time, environment, ...]."""

    seen: Encoded
    distribution: MixedDistribution
    log_prob: Tensor
    value: Tensor
    advantage: Tensor
    target: Tensor
    #: π(a|s) / μ(a|s), capped, if an older policy μ acted.
    importance: Tensor | None

    @property
    def obs(self) -> Observation:
        """With any frames stacked."""
        return self.seen.obs


def with_memory(own: Tensor, policy: StochasticPolicy, of_actor: Tensor) -> Tensor:
    """A critic's own features, and any memory of the actor's, on which the actions to come depend too."""
    return torch.cat([own, policy.memory_in(of_actor).detach()], -1) if policy.memory_size else own


@torch.no_grad()
def estimate_advantages(
    rollout: Rollout,
    policy: StochasticPolicy,
    critic: nn.Module,
    gamma: float,
    lam: float,
    *,
    scaler: RewardScaler | None = None,
    ranks: Ranks = ALONE,
    critic_input: Perception | None = None,
) -> Advantages:
    """Advantages and value targets: by GAE, or by V-trace where an older policy acted."""
    seen, reward = policy.encode_rollout(rollout), rollout.reward
    if scaler is not None:
        scaler.observe(reward, rollout.first, ranks)
        reward = scaler(reward)
    features, next_features = seen.features, seen.next_features
    if critic_input is not None:
        features = with_memory(critic_input.encode_steps(seen.obs), policy, features)
        next_features = with_memory(critic_input.encode_steps(seen.next_obs), policy, next_features)
    value, next_value = critic(features).squeeze(-1), critic(next_features).squeeze(-1)
    distribution = policy.distribution(seen.features, seen.obs)
    log_prob = distribution.log_prob(rollout.action)
    importance = trace = None
    if rollout.log_prob is not None:
        importance = (log_prob - rollout.log_prob).exp().clamp(max=MAX_IMPORTANCE)
        trace = importance.clamp(max=1)
    advantage = gae(reward, value, next_value, rollout.terminated, rollout.done, gamma, lam, trace)
    target = value + (advantage if trace is None else trace * advantage)
    return Advantages(seen, distribution, log_prob, value, advantage, target, importance)
