"""Offline meta-RL: the offline phase of SMAC (Pong et al., arXiv 2107.03974)."""

from collections.abc import Sequence
from typing import Annotated, Any

import torch

from lightning_rl.algorithms.awac import awac_losses
from lightning_rl.algorithms.meta_awac.contexts import draw_contexts
from lightning_rl.algorithms.meta_awac.policy import ContextPolicy
from lightning_rl.config.schema import Count, NonNegative, Positive, Proportion, between, check_options
from lightning_rl.core.adam import Adam
from lightning_rl.core.algorithm import Algorithm, Metrics
from lightning_rl.core.batches import Groups, Needs, ReplayNeeds, Transitions
from lightning_rl.core.run import run_of
from lightning_rl.data.offline import table_of
from lightning_rl.errors import ConfigError
from lightning_rl.functional.gaussians import kl_from_standard
from lightning_rl.functional.tensors import each
from lightning_rl.networks.action_values import ActionValues
from lightning_rl.networks.mlp import MLP, Activation
from lightning_rl.spaces import Spaces


class MetaAWAC(Algorithm):
    """Offline meta-RL: AWAC conditioned on a latent z, which is inferred from a few steps of the task.

    Those steps are called the context. Tasks must differ in their rewards. It refuses `frame_stack` and
    `actor_obs`.

    Args:
        lr: Adam's learning rate, for every network.
        gamma: The discount factor γ.
        tau: The target critics move this fraction of the way to the critics in each update (Polyak
            averaging).
        beta: The temperature β of the weights exp(advantage / β) in the actor's loss.
        tasks_per_batch: The number of tasks in each update.
        batch_size: The number of transitions from each task in an update.
        context_size: The number of further transitions from each task, from which z is inferred. Evaluation
            gives the policy as many.
        latents: The number of dimensions of z.
        kl_weight: The weight of the KL divergence between the posterior over z and N(0, I), relative to the
            sum of the squared errors in predicting a task's rewards.
        hidden: The widths of the hidden layers of every network.
        activation: The activation function of the hidden layers.
    """

    fixed_options = Algorithm.fixed_options | {"latents"}
    policy: ContextPolicy

    def __init__(
        self,
        lr: Positive = 3e-4,
        gamma: Proportion = 0.99,
        tau: Annotated[Positive, between(0, 1)] = 0.005,
        beta: Positive = 1.0,
        tasks_per_batch: Count = 4,
        batch_size: Count = 128,
        context_size: Count = 64,
        latents: Count = 5,
        kl_weight: NonNegative = 0.1,
        hidden: Sequence[Count] = (256, 256),
        activation: Activation = "relu",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_options(MetaAWAC, "model", locals())
        if self.frame_stack > 1:
            raise ConfigError(
                "MetaAWAC's context is single steps in any order, so --model.frame_stack must be 1."
            )
        replay = ReplayNeeds(context_size + batch_size, gamma, groups=Groups(tasks_per_batch, "task"))
        self.needs = Needs(1, 1, replay, learns_from="dataset")
        self.lr, self.tau, self.beta, self.kl_weight = lr, tau, beta, kl_weight
        self.hidden, self.activation, self.sizes = hidden, activation, (latents, context_size)

    def build(self, spaces: Spaces) -> None:
        policy = ContextPolicy(spaces, self.hidden, self.activation, *self.sizes, **self.policy_options)
        self.policy = policy
        self.critics = ActionValues(spaces, policy.features, self.hidden, self.activation)
        self.decoder = MLP([policy.features + policy.action_input.size, *self.hidden, 1], self.activation)

    def configure_optimizers(self) -> Any:
        policy = self.policy
        self.context_optimizer = Adam(
            [*policy.context_encoder.parameters(), *self.decoder.parameters()], self.lr
        )
        self.critic_optimizer = Adam([*policy.encoder.parameters(), *self.critics.parameters()], self.lr)
        self.actor_optimizer = Adam(policy.actor_parameters(), self.lr)
        return [self.context_optimizer, self.critic_optimizer, self.actor_optimizer]

    def task_contexts(self, seed: int, size: int | None = None) -> list[Transitions]:
        run, size = run_of(self.trainer), self.policy.context_size if size is None else size
        return draw_contexts(table_of(run), [task.name for task in run.tasks], size, seed)

    def update(self, batch: Transitions) -> None:
        self.learn(self.step, batch)

    def step(self, batch: Transitions) -> Metrics:
        terms = self.held_out(batch)
        self.minimize(terms["reward"] + self.kl_weight * terms["kl"], self.context_optimizer)
        self.minimize(terms["critic"], self.critic_optimizer)
        self.minimize(terms["actor"], self.actor_optimizer)
        self.critics.follow(self.tau)
        losses = {f"loss/{name}": terms[name].detach() for name in ("reward", "kl", "critic", "actor")}
        return losses | {"train/q": terms["q"], "train/effective_batch": terms["effective_batch"]}

    def held_out(self, tasks: Transitions) -> Metrics:
        """The losses of a batch shaped [task, step], in which each task's first steps are its context."""
        policy, split, count = self.policy, self.policy.context_size, len(tasks.reward)
        context = each(lambda part: part[:, :split].flatten(0, 1), tasks)
        batch = each(lambda part: part[:, split:].flatten(0, 1), tasks)
        with torch.no_grad():
            seen, next_features = policy.encode(context.obs), policy.encode(batch.next_obs)
        features = policy.encode(batch.obs)

        mean, variance = policy.posterior(
            *(part.unflatten(0, (count, -1)) for part in (seen, context.action, context.reward))
        )
        z = (mean + variance.sqrt() * torch.randn_like(mean)).repeat_interleave(len(features) // count, 0)
        predicted = self.decoder(torch.cat([features.detach(), z, policy.action_input(batch.action)], -1))
        inference = {
            "reward": (predicted.squeeze(-1) - batch.reward).square().sum() / count,
            "kl": kl_from_standard(mean, variance).mean(),
        }

        # The context encoder learns from rewards alone, and not from the critics.
        given = [torch.cat([part, z.detach()], -1) for part in (features, next_features)]
        return inference | awac_losses(policy, self.critics, batch, given[0], given[1], self.beta)
