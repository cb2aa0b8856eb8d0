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
    """Estimates under the current policy and critic, as tensors of shape [time, environment, ...].

    Attributes:
        advantage: The advantage of each step.
        target: The regression target for the critic.
        value: The critic's value of each observation.
        log_prob: The log probability of each action under the current policy.
        obs: The observations, with any frames stacked.
    """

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
    """Estimate advantages and value targets by GAE, or by V-trace if an older policy acted.

    Args:
        rollout: The fresh `Rollout`.
        policy: The current `StochasticPolicy`.
        critic: A module that maps the policy's features to values of shape [..., 1].
        gamma: The discount factor γ.
        lam: The λ of generalised advantage estimation.
    """
    seen = policy.encode_rollout(rollout)
    features, next_features = seen.features, seen.next_features
    if critic_input is not None:
        own, following = critic_input.encode_both(seen.obs, seen.next_obs, rollout)
        features, next_features = (
            with_memory(own, policy, features),
            with_memory(following, policy, next_features),
        )
    value, next_value = critic(features).squeeze(-1), critic(next_features).squeeze(-1)
    distribution = policy.distribution(seen.features, seen.obs)
    log_prob = distribution.log_prob(rollout.action)
    estimates = from_values(rollout, log_prob, value, next_value, gamma, lam, scaler, ranks)
    return Advantages(seen, distribution, log_prob, value, *estimates)


def from_values(
    rollout: Rollout,
    log_prob: Tensor,
    value: Tensor,
    next_value: Tensor,
    gamma: float,
    lam: float,
    scaler: RewardScaler | None,
    ranks: Ranks,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The last three of `Advantages`."""
    reward, importance, trace = rollout.reward, None, None
    if scaler is not None:
        scaler.observe(reward, rollout.first, ranks)
        reward = scaler(reward)
    if rollout.log_prob is not None:
        importance = (log_prob - rollout.log_prob).exp().clamp(max=MAX_IMPORTANCE)
        trace = importance.clamp(max=1)
    advantage = gae(reward, value, next_value, rollout.terminated, rollout.done, gamma, lam, trace)
    target = value + (advantage if trace is None else trace * advantage)
    return advantage, target, importance
