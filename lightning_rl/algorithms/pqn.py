"""The parallelised Q-network (Gallici et al., arXiv 2407.04811)."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_rl.algorithms.minibatches import Batch, shuffled
from lightning_rl.config.schema import Count, Positive, Proportion, Repeats, check_options
from lightning_rl.core.adam import Adam
from lightning_rl.core.algorithm import Algorithm, Metrics
from lightning_rl.core.batches import Needs, Rollout
from lightning_rl.functional.losses import double_q_value, weighted_mean
from lightning_rl.functional.returns import lambda_return
from lightning_rl.functional.schedules import Schedule, anneal
from lightning_rl.functional.tensors import Observation, merge_steps
from lightning_rl.networks.mlp import Activation
from lightning_rl.policies.greedy import GreedyPolicy, greedy_refusal
from lightning_rl.spaces import Spaces


class PQN(Algorithm):
    """Q-learning from fresh rollouts, for discrete actions.

    LayerNorm takes the place of a target network, and many copies of the environment take that of a replay
    buffer.

    Args:
        lr: Adam's learning rate.
        gamma: The discount factor γ.
        q_lambda: The λ of the Q(λ) targets; 0 gives one-step Q-learning.
        epochs: The number of passes over each rollout.
        minibatches: The number of minibatches that each pass is split into.
        epsilon_start: The probability ε of a random action at the start of training.
        epsilon_end: The final value of ε.
        epsilon_fraction: The fraction of the budget over which ε falls to its final value.
        hidden: The widths of the hidden layers.
        activation: The activation function of the hidden layers.
        layer_norm: Put a LayerNorm before each activation, in the built-in encoder too.
        max_grad_norm: Clip the gradient to this norm; null turns clipping off.
        lr_schedule: How the learning rate changes over the budget. `linear` and `cosine` take it to 0.
    """

    fixed_options = Algorithm.fixed_options | {"layer_norm", "epsilon_start"}
    group_options = ("actor_obs",)
    policy: GreedyPolicy

    def __init__(
        self,
        lr: Positive = 5e-4,
        gamma: Proportion = 0.99,
        q_lambda: Proportion = 0.65,
        epochs: Repeats = 4,
        minibatches: Count = 8,
        epsilon_start: Proportion = 1.0,
        epsilon_end: Proportion = 0.05,
        epsilon_fraction: Positive = 0.2,
        hidden: Sequence[Count] = (128, 128),
        activation: Activation = "relu",
        layer_norm: bool = True,
        max_grad_norm: float | None = 10.0,
        lr_schedule: Schedule = "linear",
        **kwargs: Any,
    ) -> None:
        check_options(PQN, "model", locals())
        super().__init__(max_grad_norm=max_grad_norm, lr_schedule=lr_schedule, **kwargs)
        # Q(λ) takes its actions from any policy, so it needs no correction for an older one.
        self.needs = Needs(num_envs=32, round_steps=1024, corrects_lag=True)
        self.lr, self.gamma, self.q_lambda = lr, gamma, q_lambda
        self.epochs, self.minibatch_count = epochs, minibatches
        self.epsilon_range, self.epsilon_fraction = (epsilon_start, epsilon_end), epsilon_fraction
        self.hidden, self.activation, self.layer_norm = hidden, activation, layer_norm

    @classmethod
    def refusal(cls, spaces: Spaces) -> str | None:
        return greedy_refusal(spaces)

    def build(self, spaces: Spaces) -> None:
        self.policy = GreedyPolicy(
            spaces, self.hidden, self.activation, False, self.layer_norm, **self.policy_options
        )
        self.policy.epsilon.fill_(self.epsilon_range[0])

    def configure_optimizers(self) -> Any:
        self.optimizer = Adam(self.policy.parameters(), self.lr)
        return self.optimizer

    def anneal(self, progress: float) -> None:
        super().anneal(progress)
        # For the next round's acting, hence the clock's progress.
        epsilon = anneal("linear", self.clock.progress / self.epsilon_fraction, *self.epsilon_range)
        self.policy.epsilon.fill_(epsilon)
        self.meter.add({"train/epsilon": epsilon})

    def _updates_per_rollout(self, steps: int) -> tuple[int, int]:
        rows = math.ceil(steps / self.minibatch_count)
        return self.epochs * math.ceil(steps / rows), rows

    def update(self, batch: Rollout) -> None:
        obs, next_obs = self.policy.stack_rollout(batch)
        data = {"obs": obs, "action": batch.action, "weight": batch.valid.float()}
        data["target"] = self.targets(batch, next_obs)
        for minibatch in shuffled(data, self.epochs, size=0, length=0, count=self.minibatch_count):
            self.learn(self.step, minibatch)

    @torch.no_grad()
    def targets(self, rollout: Rollout, next_obs: Observation) -> Tensor:
        """Peng's Q(λ) returns, as [time, environment]. They stay fixed over the rollout's epochs."""
        policy = self.policy
        values = policy.head(policy.encode_steps(next_obs).flatten(0, 1))
        # By its index, since a final observation's mask may allow nothing.
        best = double_q_value(policy.allowed(values, merge_steps(next_obs)), values).view_as(rollout.reward)
        return lambda_return(
            rollout.reward, self.gamma * ~rollout.terminated, best, self.q_lambda * ~rollout.done
        )

    def step(self, batch: Batch) -> Metrics:
        policy, weight = self.policy, batch["weight"]
        q = policy.head(policy.encode(batch["obs"])).gather(-1, policy.index(batch["action"])).squeeze(-1)
        loss = self.minimize(weighted_mean(0.5 * (q - batch["target"]).square(), weight), self.optimizer)
        return {"loss/q": loss, "train/q": weighted_mean(q.detach(), weight)}
