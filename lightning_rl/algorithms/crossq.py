"""CrossQ (Bhatt et al., arXiv 1902.05605)."""

from collections.abc import Sequence
from typing import Annotated, Any

import torch
from torch import Tensor

from lightning_rl.algorithms.soft import BatchNormed, NormedBatch, Tried
from lightning_rl.config.schema import Count, Positive, Proportion, UsedWith, between, check_options
from lightning_rl.core.algorithm import Metrics
from lightning_rl.core.batches import ReplayNeeds, Transitions
from lightning_rl.core.compiling import Payoff
from lightning_rl.functional.losses import td_target
from lightning_rl.networks.batch_normed import RenormalizedMLP
from lightning_rl.networks.mlp import Activation
from lightning_rl.policies.renormalized import RenormalizedPolicy
from lightning_rl.spaces import Spaces

CRITICS = 2


class CrossQ(BatchNormed):
    """SAC with batch renormalisation in place of target networks, for continuous actions with finite bounds.

    Args:
        lr: Adam's learning rate, for the actor, the critics and the temperature.
        gamma: The discount factor γ.
        batch_size: The number of transitions in each update.
        n_step: The number of rewards that are summed before the target bootstraps (n-step returns).
        policy_delay: The number of critic updates for each update of the actor.
        temperature: The weight α of the entropy term, or its initial value if it is learned.
        auto_temperature: Learn the temperature so that the policy's entropy stays at its target.
        target_entropy: The entropy that the learned temperature aims at. Default: minus the number of action
            dimensions.
        noise_correlation: The correlation between the exploration noise of successive steps, in the warm-up
            too. Raise it for tasks that need momentum.
        hidden: The widths of the actor's hidden layers.
        critic_hidden: The widths of each critic's hidden layers. The paper's are 2,048 wide.
        activation: The activation function of the hidden layers.
        renormalize_after: The number of updates that a network makes with plain batch normalisation, before
            it switches to batch renormalisation.
    """

    fixed_options = BatchNormed.fixed_options | {"noise_correlation", "renormalize_after"}
    compiling_pays = Payoff(cost=100, per_update=6e-3)
    _betas = (0.5, 0.999)

    def __init__(
        self,
        lr: Positive = 1e-3,
        gamma: Proportion = 0.99,
        batch_size: NormedBatch = 256,
        n_step: Count = 1,
        policy_delay: Count = 3,
        temperature: Positive = 1.0,
        auto_temperature: bool = True,
        target_entropy: Annotated[float | None, UsedWith("auto_temperature", True)] = None,
        noise_correlation: Proportion = 0.0,
        hidden: Sequence[Count] = (256, 256),
        critic_hidden: Sequence[Count] = (1024, 1024),
        activation: Activation = "relu",
        renormalize_after: Annotated[int, between(0, 10**15)] = 100_000,
        **kwargs: Any,
    ) -> None:
        check_options(CrossQ, "model", locals())
        super().__init__(critic_hidden=critic_hidden, **kwargs)
        self._set_up(ReplayNeeds(batch_size, gamma, n_step), lr, policy_delay, temperature, auto_temperature)
        self.hidden, self.activation, self.renormalize_after = hidden, activation, renormalize_after
        self.target_entropy = target_entropy
        self.policy_options["noise_correlation"] = noise_correlation

    def build(self, spaces: Spaces) -> None:
        shape = self.hidden, self.activation, self.renormalize_after
        self.policy = RenormalizedPolicy(spaces, *shape, **self.policy_options)
        self.build_critic_input(spaces)
        self.critics = self._new_critics()
        self.entropy_goal = float(-spaces.continuous if self.target_entropy is None else self.target_entropy)

    def _new_critics(self) -> RenormalizedMLP:
        sizes = [self.valuing.features + self.policy.size, *self.critic_widths(self.hidden), 1]
        return RenormalizedMLP(sizes, self.activation, self.renormalize_after, CRITICS)

    def reset_critic(self) -> None:
        self.restart(self.critics, self._new_critics())

    def _q(self, features: Tensor, action: Tensor, learning: bool) -> Tensor:
        return self.critics(torch.cat([features, action], -1).expand(CRITICS, -1, -1), learning).squeeze(-1)

    def _improve_critics(self, batch: Transitions) -> tuple[Metrics, Tensor]:
        # In one pass, or the policy's actions at s′ would be normalised by statistics that never saw them.
        both, _ = self._joined(batch)
        q, next_q = self._q(both.features, both.action, learning=True).chunk(2, 1)
        target = td_target(batch.reward, batch.discount, next_q.detach().amin(0) + both.bonus)
        loss = self.minimize(0.5 * (q - target).square().mean(1).sum(), self.critic_optimizer)
        return {"loss/critic": loss, "train/q": q.detach().mean()}, both.features.chunk(2)[0]

    def _value(self, features: Tensor, tried: Tried) -> Tensor:
        return self._q(features, tried.numbers, learning=False).amin(0)
