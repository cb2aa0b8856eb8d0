"""The policy of on-policy algorithms: a distribution over any action space, optionally with memory."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_rl.core.batches import Rollout
from lightning_rl.core.policy import Policy
from lightning_rl.functional.distributions import MixedDistribution, forbid
from lightning_rl.functional.tensors import Observation, State
from lightning_rl.networks.mlp import MLP
from lightning_rl.spaces import MASK, Spaces


class Encoded(NamedTuple):
    """A rollout as the policy saw it, as [time, environment, ...]."""

    obs: Observation
    features: Tensor
    next_features: Tensor
    #: The recurrent state before each step.
    memory: Tensor | None
    next_obs: Observation


class StochasticPolicy(Policy):
    """A policy with Gaussians for continuous actions and categorical distributions for discrete ones.

    The Gaussians' standard deviations are learned, and do not depend on the observation.

    Args:
        spaces: The environment's `Spaces`.
        hidden: The widths of the hidden layers.
        activation: The activation function: `relu`, `tanh`, `elu` or `silu`.
        log_std_init: The initial log standard deviation of the Gaussians.
        memory_size: The size of a GRU's state, which is appended to the features. With 0, there is no GRU.
        options: The arguments of `Policy`. Pass the algorithm's `policy_options`.

    Attributes:
        head: The `MLP` from the features to the means and the logits.
    """

    def __init__(
        self,
        spaces: Spaces,
        hidden: Sequence[int],
        activation: str,
        log_std_init: float = 0.0,
        memory_size: int = 0,
        **options: Any,
    ) -> None:
        super().__init__(spaces, **options)
        self.options |= {
            "hidden": hidden,
            "activation": activation,
            "log_std_init": log_std_init,
            "memory_size": memory_size,
        }
        self.continuous, self.choices = spaces.continuous, spaces.choices
        self.memory_size = memory_size
        self.gru = nn.GRUCell(self.features, memory_size) if memory_size else None
        # The heads read the present beside the memory, so the memory need only hold the past.
        self.features += memory_size
        outputs = self.continuous + sum(self.choices)
        self.head = MLP([self.features, *hidden, outputs], activation, output_gain=0.01)
        if self.continuous:
            self.log_std = nn.Parameter(torch.full((self.continuous,), float(log_std_init)))

    def initial_state(self, batch: int) -> State:
        state = super().initial_state(batch)
        if self.memory_size:
            state["memory"] = torch.zeros(batch, self.memory_size, device=self.device)
        return state

    def actor_parameters(self) -> list[nn.Parameter]:
        """What an actor's loss trains where the critics train the encoder."""
        return [*self.head.parameters(), *self.parameters(recurse=False)]

    def remember(self, features: Tensor, memory: Tensor, first: Tensor) -> Tensor:
        assert self.gru is not None
        return self.gru(features, memory * ~first.unsqueeze(-1)).float()

    def memory_in(self, features: Tensor) -> Tensor:
        """The columns of the heads' features that are the memory; none if there is none."""
        return features[..., self.features - self.memory_size :]

    def unroll(self, features: Tensor, memory: Tensor, first: Tensor) -> Tensor:
        """The memory after each step of [time, batch, ...] sequences."""
        memories = []
        for step, starts in zip(features.unbind(), first.unbind(), strict=True):
            memory = self.remember(step, memory, starts)
            memories.append(memory)
        return torch.stack(memories)

    def distribution(self, features: Tensor, obs: Observation) -> MixedDistribution:
        """Return the distribution over flat actions. It has `sample`, `log_prob` and `entropy`.

        Args:
            features: The features from `encode`, followed by the GRU's state if there is one.
            obs: The observations, from which any action mask is read.
        """
        params = self.head(features)
        mean, logits = (
            params.split([self.continuous, sum(self.choices)], -1) if self.continuous else (None, params)
        )
        logits = forbid(logits, obs[MASK] if self.spaces.masked else None)
        params = logits if mean is None else torch.cat([mean, self.log_std.expand_as(mean), logits], -1)
        return MixedDistribution(params, self.continuous, self.choices)

    def action_distribution(self, obs: Observation) -> MixedDistribution:
        """Encode observations and return their `distribution`, for a policy with no GRU.

        Args:
            obs: A batch of observations as a dict of tensors, with any frames stacked.
        """
        return self.distribution(self.encode(obs), obs)

    def decide(
        self, obs: Observation, state: State, first: Tensor, deterministic: bool
    ) -> tuple[Tensor, State]:
        features = self.encode(obs)
        if self.memory_size:
            state = state | {"memory": self.remember(features, state["memory"], first)}
            features = torch.cat([features, state["memory"]], -1)
        return self.distribution(features, obs).sample(deterministic), state

    @torch.no_grad()
    def encode_rollout(self, rollout: Rollout) -> Encoded:
        """Recompute what acting saw. Doing so in one batch is cheaper than storing it step by step."""
        obs, next_obs = self.stack_rollout(rollout)
        features, next_features = self.encode_both(obs, next_obs, rollout)
        if not self.memory_size:
            return Encoded(obs, features, next_features, None, next_obs)
        after = self.unroll(features, rollout.state["memory"], rollout.first)
        ongoing = torch.zeros_like(rollout.first).flatten()
        ahead = self.remember(next_features.flatten(0, 1), after.flatten(0, 1), ongoing).view_as(after)
        before = torch.cat([rollout.state["memory"].unsqueeze(0), after[:-1]])
        features, next_features = torch.cat([features, after], -1), torch.cat([next_features, ahead], -1)
        return Encoded(obs, features, next_features, before, next_obs)

    @torch.no_grad()
    def log_prob(self, rollout: Rollout) -> Tensor:
        """Of each action in a rollout. Runners that work ahead of the learner send it along."""
        seen = self.encode_rollout(rollout)
        return self.distribution(seen.features, seen.obs).log_prob(rollout.action)
