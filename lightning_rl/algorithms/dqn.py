"""Deep Q-learning (Mnih et al., 2015), with double Q, a dueling head, n-step targets and priorities."""

from collections.abc import Sequence
from typing import Annotated, Any

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_rl.config.schema import Count, Positive, Proportion, UsedWith, check_options
from lightning_rl.core.adam import Adam
from lightning_rl.core.algorithm import Algorithm, Metrics
from lightning_rl.core.batches import Needs, ReplayNeeds, Transitions
from lightning_rl.functional.losses import double_q_value, td_target
from lightning_rl.functional.schedules import anneal
from lightning_rl.networks.mlp import Activation, follow, frozen_copy
from lightning_rl.policies.greedy import GreedyPolicy, greedy_refusal
from lightning_rl.spaces import Spaces


class DQN(Algorithm):
    """Deep Q-learning, for discrete actions.

    Args:
        lr: Adam's learning rate.
        gamma: The discount factor γ.
        batch_size: The number of transitions in each update.
        n_step: The number of rewards that are summed before the target bootstraps (n-step returns).
        double: Use double Q-learning: the online network chooses the next action, and the target network
            values it.
        dueling: Use a dueling head, which splits Q into the state's value and the actions' advantages.
        prioritized: Use prioritised replay, which draws transitions with a large TD error more often (Schaul
            et al., arXiv 1511.05952).
        priority_alpha: The exponent α of the priorities. With 0, all transitions are equally likely.
        priority_beta: The initial exponent β of the importance weights. It rises to 1 over the budget.
        target_every: The number of updates between copies of the weights to the target network.
        epsilon_start: The probability ε of a random action at the start of training.
        epsilon_end: The final value of ε.
        epsilon_fraction: The fraction of the budget over which ε falls to its final value.
        hidden: The widths of the hidden layers.
        activation: The activation function of the hidden layers.
        max_grad_norm: Clip the gradient to this norm; null turns clipping off.
        layer_norm: Put a LayerNorm before each activation, in the built-in encoder too. This steadies the
            values.
    """

    fixed_options = Algorithm.fixed_options | {"dueling", "prioritized", "priority_alpha", "epsilon_start"}
    fixed_options |= {"layer_norm"}
    group_options = ("actor_obs",)
    policy: GreedyPolicy

    def __init__(
        self,
        lr: Positive = 5e-4,
        gamma: Proportion = 0.99,
        batch_size: Count = 64,
        n_step: Count = 3,
        double: bool = True,
        dueling: bool = True,
        prioritized: bool = False,
        priority_alpha: Annotated[Proportion, UsedWith("prioritized", True)] = 0.6,
        priority_beta: Annotated[Proportion, UsedWith("prioritized", True)] = 0.4,
        target_every: Count = 100,
        epsilon_start: Proportion = 1.0,
        epsilon_end: Proportion = 0.05,
        epsilon_fraction: Positive = 0.1,
        hidden: Sequence[Count] = (128, 128),
        activation: Activation = "relu",
        max_grad_norm: float | None = 10.0,
        layer_norm: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(max_grad_norm=max_grad_norm, **kwargs)
        check_options(DQN, "model", locals())
        priority = (priority_alpha, priority_beta) if prioritized else None
        replay = ReplayNeeds(batch_size, gamma, n_step, priority, warmup_steps=1000, updates_per_step=0.25)
        self.needs = Needs(num_envs=1, round_steps=16, replay=replay)
        self.lr, self.double_q, self.dueling, self.target_every = lr, double, dueling, target_every
        self.epsilon_range, self.epsilon_fraction = (epsilon_start, epsilon_end), epsilon_fraction
        self.hidden, self.activation, self._layer_norm = hidden, activation, layer_norm

    @classmethod
    def refusal(cls, spaces: Spaces) -> str | None:
        return greedy_refusal(spaces)

    def build(self, spaces: Spaces) -> None:
        self.policy = GreedyPolicy(
            spaces, self.hidden, self.activation, self.dueling, self._layer_norm, **self.policy_options
        )
        self.policy.epsilon.fill_(self.epsilon_range[0])
        self.target_encoder = frozen_copy(self.policy.encoder)
        self.target_head = frozen_copy(self.policy.head)

    def configure_optimizers(self) -> Any:
        self.optimizer = Adam(self.policy.parameters(), self.lr)
        return self.optimizer

    def anneal(self, progress: float) -> None:
        super().anneal(progress)
        # For the next round's acting, hence the clock's progress.
        epsilon = anneal("linear", self.clock.progress / self.epsilon_fraction, *self.epsilon_range)
        self.policy.epsilon.fill_(epsilon)
        self.meter.add({"train/epsilon": epsilon})

    def update(self, batch: Transitions) -> Tensor | None:
        results = self.learn(self.step, batch)
        if self.clock.updates % self.target_every == 0:
            follow(self.target_encoder, self.policy.encoder, 1.0)
            follow(self.target_head, self.policy.head, 1.0)
        return results.get("priority")

    def step(self, batch: Transitions) -> Metrics:
        policy = self.policy
        with torch.no_grad():
            inputs = policy.preprocess(batch.next_obs)
            next_q = self.target_head(self.target_encoder(inputs))
            selector = policy.head(policy.encoder(inputs)) if self.double_q else next_q
            next_value = double_q_value(policy.allowed(selector, batch.next_obs), next_q)
            target = td_target(batch.reward, batch.discount, next_value)
        q = policy.head(policy.encode(batch.obs)).gather(-1, policy.index(batch.action)).squeeze(-1)
        loss = F.huber_loss(q, target, reduction="none")
        results = {"train/q": q.detach().mean()}
        if batch.weight is not None:
            loss = loss * batch.weight
            results["priority"] = (q.detach() - target).abs()
        results["loss/q"] = self.minimize(loss.mean(), self.optimizer)
        return results
