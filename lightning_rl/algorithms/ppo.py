"""Proximal policy optimisation (Schulman et al., arXiv 1707.06347)."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Annotated, Any, Literal

import torch
from torch import Tensor

from lightning_rl.algorithms import blocks
from lightning_rl.algorithms.advantages import estimate_advantages, from_values, with_memory
from lightning_rl.algorithms.minibatches import Batch, shuffled, unroll
from lightning_rl.config.schema import (
    Count,
    NonNegative,
    Positive,
    Proportion,
    Repeats,
    Requires,
    UsedWith,
    between,
    check_options,
    note_unused,
)
from lightning_rl.core.actor_critic import ActorCritic
from lightning_rl.core.adam import Adam
from lightning_rl.core.algorithm import Metrics
from lightning_rl.core.batches import Needs, Rollout
from lightning_rl.core.gradients import loss_with
from lightning_rl.core.optimizer import TraceableOptimizer
from lightning_rl.core.perception import of_successors
from lightning_rl.errors import ConfigError, notices
from lightning_rl.functional import losses
from lightning_rl.functional.distributions import MixedDistribution
from lightning_rl.functional.schedules import Schedule, adapt_rate, anneal
from lightning_rl.functional.tensors import Observation, each, merge_steps
from lightning_rl.networks.mlp import MLP, Activation
from lightning_rl.networks.normalizers import RewardScaler
from lightning_rl.policies.stochastic import StochasticPolicy
from lightning_rl.spaces import Spaces

METRICS = ("loss/policy", "loss/value", "train/entropy", "train/kl", "train/clip_fraction")
ESTIMATES = ("advantage", "target", "importance")


class PPO(ActorCritic):
    """Proximal policy optimisation, for any observation and action space.

    Args:
        lr: Adam's learning rate.
        gamma: The discount factor γ.
        gae_lambda: The λ of generalised advantage estimation (GAE).
        epochs: The number of passes over each rollout.
        batch_size: The number of steps in a minibatch. A short last one is filled up from the start of the
            shuffled rollout.
        clip: How far the probability ratio may move from 1 before it is clipped; null turns clipping off.
        clip_schedule: How `clip` changes over the budget. `linear` and `cosine` take it to 0.
        entropy_coef: The weight of the entropy bonus.
        value_coef: The weight of the value loss.
        kl_target: Add a KL penalty, whose weight doubles or halves after each rollout to keep the policy's
            change near this KL divergence. Default: no penalty.
        kl_stop: End a rollout's epochs early once a minibatch's estimated KL divergence exceeds this.
            Default: no early stop.
        normalize_advantages: Standardise the advantages to zero mean and unit variance.
        normalize_rewards: Divide rewards by the running standard deviation of the discounted return.
        hidden: The widths of the hidden layers of the actor and of the critic. The two share at most the
            encoder and the GRU.
        activation: The activation function of the hidden layers.
        log_std_init: The initial log standard deviation of continuous actions, in units where their bounds
            are ±1.
        recurrent: Give the agent a memory, in the form of a GRU.
        memory_size: The size of the GRU's hidden state.
        sequence_length: The number of steps that gradients flow back through the GRU.
        max_grad_norm: Clip the gradient to this norm; null turns clipping off.
        normalize_observations: Standardise Box observations, except images, by their running mean and
            standard deviation.
        lr_schedule: How the learning rate changes. `linear` and `cosine` take it to 0 over the budget.
            `adaptive` starts from `lr`, and adjusts it before each minibatch to keep the KL divergence near
            `desired_kl`.
        desired_kl: The KL divergence from the rollout's policy that the adaptive learning rate aims at.
        value_clip: Use the clipped value loss, under which a value gets no gradient once it has improved by
            this much on its estimate in the rollout. Default: no clipping.
        advantages_over: Whether advantages are standardised within each minibatch or over the whole rollout.
        minibatches: Split each rollout into this many minibatches, whatever its size. Default: as many as
            `batch_size` gives.
        adam_eps: The ε in Adam's denominator.
    """

    fixed_options = ActorCritic.fixed_options | {
        "recurrent",
        "memory_size",
        "log_std_init",
        "normalize_rewards",
    }
    learns_as_it_acts = True  # Or dropout alone would move the ratio from 1, and be clipped.
    policy: StochasticPolicy
    clip_now: Tensor
    kl_weight: Tensor
    #: 0 until a rollout's first step. The KL is only rounding before that.
    has_moved: Tensor

    def __init__(
        self,
        lr: Positive = 3e-4,
        gamma: Proportion = 0.99,
        gae_lambda: Proportion = 0.95,
        epochs: Repeats = 10,
        batch_size: Count = 64,
        clip: Positive | None = 0.2,
        clip_schedule: Annotated[Schedule, Requires("clip")] = "constant",
        entropy_coef: NonNegative = 0.0,
        value_coef: NonNegative = 0.5,
        kl_target: Positive | None = None,
        kl_stop: Positive | None = None,
        normalize_advantages: bool = True,
        normalize_rewards: bool = True,
        hidden: Sequence[Count] = (64, 64),
        activation: Activation = "tanh",
        log_std_init: Annotated[float, between(-20, 5)] = 0.0,
        recurrent: bool = False,
        memory_size: Annotated[Count, UsedWith("recurrent", True)] = 64,
        sequence_length: Annotated[Count, UsedWith("recurrent", True)] = 16,
        max_grad_norm: float | None = 0.5,
        normalize_observations: bool = True,
        lr_schedule: Literal["constant", "linear", "cosine", "adaptive"] = "constant",
        desired_kl: Annotated[Positive, UsedWith("lr_schedule", "adaptive")] = 0.01,
        value_clip: Positive | None = None,
        advantages_over: Annotated[
            Literal["minibatch", "rollout"], UsedWith("normalize_advantages", True)
        ] = "minibatch",
        minibatches: Count | None = None,
        adam_eps: Positive = 1e-5,
        **kwargs: Any,
    ) -> None:
        check_options(PPO, "model", locals())
        super().__init__(
            lr_schedule="constant" if lr_schedule == "adaptive" else lr_schedule,
            max_grad_norm=max_grad_norm,
            normalize_observations=normalize_observations,
            **kwargs,
        )
        if minibatches is not None:
            note_unused(PPO, "model", "with --model.minibatches", batch_size=batch_size)
        self.needs = Needs(num_envs=8, round_steps=1024, corrects_lag=True)
        self.lr, self.gamma, self.gae_lambda = lr, gamma, gae_lambda
        self.epochs, self.batch_size, self.minibatch_count = epochs, batch_size, minibatches
        self.desired_kl = desired_kl if lr_schedule == "adaptive" else None
        self.value_clip, self.adam_eps = value_clip, adam_eps
        self.clip, self.clip_schedule = clip, clip_schedule
        self.entropy_coef, self.value_coef = entropy_coef, value_coef
        self.kl_target, self.kl_stop = kl_target, kl_stop
        self.normalize_advantages, self.advantages_over = normalize_advantages, advantages_over
        self.hidden, self.activation, self.log_std_init = hidden, activation, log_std_init
        self.memory_size, self.sequence_length = memory_size * recurrent, sequence_length
        self.reward_scaler = RewardScaler(gamma) if normalize_rewards else None
        self.register_buffer("clip_now", torch.tensor(float(clip or "inf")), persistent=False)
        self.register_buffer("kl_weight", torch.tensor(1.0))
        self.register_buffer("has_moved", torch.tensor(0.0), persistent=False)

    def build(self, spaces: Spaces) -> None:
        self.policy = StochasticPolicy(
            spaces, self.hidden, self.activation, self.log_std_init, self.memory_size, **self.policy_options
        )
        self.build_critic_input(spaces)
        self.critic = self._new_critic()
        if any(part.training and "Dropout" in type(part).__name__ for part in self.policy.encoder.modules()):
            notices.warning("PPO learns in eval mode, as it acts, so the encoder's dropout has no effect.")

    def _new_critic(self) -> MLP:
        inputs = self.valuing.features + (0 if self.critic_input is None else self.memory_size)
        return MLP([inputs, *self.critic_widths(self.hidden), 1], self.activation, output_gain=1.0)

    def reset_critic(self) -> None:
        self.restart(self.critic, self._new_critic())

    def configure_optimizers(self) -> Any:
        # Marked, so that a run that resumes under another schedule starts from `lr` again.
        group = {"params": self.own_parameters()} | ({"adaptive": True} if self.desired_kl else {})
        self.optimizer = Adam([group], self.lr, eps=self.adam_eps)
        return self.optimizer

    def anneal(self, progress: float) -> None:
        super().anneal(progress)
        self.meter.add({"train/lr": self.optimizer.param_groups[0]["lr"]})
        if self.clip is not None:
            self.clip_now.fill_(anneal(self.clip_schedule, progress, self.clip))

    def update(self, batch: Rollout) -> None:
        if self.desired_kl and not isinstance(self.optimizer, TraceableOptimizer):
            raise ConfigError(
                f"--model.lr_schedule adaptive needs kit.Adam, not {type(self.optimizer).__name__}."
            )
        data = self.prepare(batch)
        self.has_moved.zero_()
        kls, ranks = [], self.clock.ranks
        for metrics in self._updates(data):
            kls.append(metrics["train/kl"])
            if self.kl_stop is not None and ranks.mean(kls[-1]) > self.kl_stop:
                break
        if self.desired_kl:
            self.optimizer.keep_rates()
        if self.kl_target is not None:
            last_epoch = ranks.mean(torch.stack(kls[-max(len(kls) // self.epochs, 1) :]).mean()).item()
            self.kl_weight.fill_(losses.adapt_kl_penalty(self.kl_weight.item(), last_epoch, self.kl_target))
            self.meter.add({"train/kl_weight": self.kl_weight.item()})

    def _updates_per_rollout(self, steps: int) -> tuple[int, int]:
        rows = (
            math.ceil(steps / self.minibatch_count) if self.minibatch_count else min(self.batch_size, steps)
        )
        return self.epochs * math.ceil(steps / rows), rows

    def _updates(self, data: Batch) -> Iterator[Metrics]:
        if self._in_blocks(self._updates_per_rollout(data["weight"].numel())[1]):
            return self._updates_in_blocks(data)
        return (self.learn(self.step, minibatch) for minibatch in self.minibatches(data))

    def prepare(self, rollout: Rollout) -> Batch:
        """Advantages, value targets and the present policy's probabilities, as [time, environment, ...]."""
        data = (
            self._estimate_in_blocks(rollout)
            if self._in_blocks(rollout.reward.numel())
            else self._estimate(rollout)
        )
        data |= {"action": rollout.action, "weight": rollout.valid.float()}
        self.meter.add({"train/explained_variance": losses.explained_variance(data["value"], data["target"])})
        if self.normalize_advantages and self.advantages_over == "rollout":
            data["advantage"] = losses.standardize(data["advantage"], data["weight"])
        unread = {"value": self.value_clip is None, "params": not (self.kl_target or self.desired_kl)}
        return {name: part for name, part in data.items() if part is not None and not unread.get(name)}

    def _estimate(self, rollout: Rollout) -> Batch:
        found = estimate_advantages(
            rollout,
            self.policy,
            self.critic,
            self.gamma,
            self.gae_lambda,
            scaler=self.reward_scaler,
            ranks=self.clock.ranks,
            critic_input=self.critic_input,
        )
        data = {name: getattr(found, name) for name in ("obs", "log_prob", "value", *ESTIMATES)}
        data["params"] = found.distribution.params
        return data | ({"memory": found.seen.memory, "first": rollout.first} if self.memory_size else {})

    def minibatches(self, data: Batch) -> Iterator[Batch]:
        """Every epoch's shuffled minibatches, all of one size: of steps, or of sequences with a memory."""
        return shuffled(data, self.epochs, self.batch_size, self.sequence_length, self.minibatch_count)

    def step(self, batch: Batch) -> Metrics:
        if self.memory_size:
            features, batch = unroll(self.policy, batch)
        else:
            features = self.policy.encode(batch["obs"])
        return self._descend(*self._objective(features, self._weighed(batch)))

    def _weighed(self, batch: Batch) -> Batch:
        """With what depends on the whole minibatch: each step's share of the loss, and its advantage."""
        weight, advantage = batch["weight"], batch["advantage"]
        if self.normalize_advantages and self.advantages_over == "minibatch":
            advantage = losses.standardize(advantage, weight)
        return batch | {"advantage": advantage, "share": weight / weight.sum().clamp(min=1)}

    def _objective(self, features: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """The loss and the `METRICS`, as sums over the steps' shares."""
        pi = self.policy.distribution(features, batch["obs"])
        log_ratio = pi.log_prob(batch["action"]) - batch["log_prob"]
        ratio = log_ratio.exp()
        policy_loss = losses.clipped_surrogate(ratio, batch["advantage"], self.clip_now)
        if "importance" in batch:
            # The clip is around the present policy, whichever acted (Hilton et al., arXiv 2110.00641).
            policy_loss = policy_loss * batch["importance"]
        value = self._value(batch["obs"], features)
        if self.value_clip is None:
            value_loss = (value - batch["target"]).square()
        else:
            value_loss = losses.clipped_value_loss(value, batch["value"], batch["target"], self.value_clip)
        loss = policy_loss + self.value_coef * value_loss
        with torch.set_grad_enabled(self.entropy_coef > 0):
            entropy = pi.entropy()
        if self.entropy_coef:
            loss = loss - self.entropy_coef * entropy
        if "params" in batch:
            with torch.set_grad_enabled(self.kl_target is not None):
                kl = MixedDistribution(batch["params"], self.policy.continuous, self.policy.choices).kl(pi)
        else:
            kl = ratio.detach() - 1 - log_ratio.detach()  # An unbiased estimate that is never negative.
        if self.kl_target is not None:
            loss = loss + self.kl_weight * kl
        with torch.no_grad():
            clipped = ((ratio - 1).abs() > self.clip_now).float()
            means = (torch.stack([policy_loss, value_loss, entropy, kl, clipped]) * batch["share"]).sum(-1)
        return (loss * batch["share"]).sum(), means

    def _value(self, obs: Observation, features: Tensor) -> Tensor:
        if self.critic_input is not None:
            features = with_memory(self.critic_input.encode(obs), self.policy, features)
        return self.critic(features).squeeze(-1)

    def _descend(self, loss: Tensor, means: Tensor) -> Metrics:
        metrics = dict(zip(METRICS, means.unbind(), strict=True))
        if self.desired_kl:
            moved_by = self.clock.ranks.mean(metrics["train/kl"]) * self.has_moved
            self.optimizer.change_rates(partial(adapt_rate, kl=moved_by, target=self.desired_kl))
            self.has_moved.fill_(1)
        self.minimize(loss, self.optimizer)
        return metrics

    # The same for the large batches of a simulator on a CPU, a block at a time.

    def _in_blocks(self, rows: int) -> bool:
        own_step = type(self).step is PPO.step and not self._gradient_hooks
        return blocks.pays(rows, self.device) and own_step and not self.memory_size

    @torch.no_grad()
    def _estimate_in_blocks(self, rollout: Rollout) -> Batch:
        (obs, next_obs), shape = self.policy.stack_rollout(rollout), rollout.reward.shape
        steps = merge_steps({"obs": obs, "action": rollout.action})
        data = each(
            lambda x: x.unflatten(0, shape), blocks.joined(self._compiled(self._judge), steps, shape.numel())
        )
        next_value = of_successors(data["value"], next_obs, rollout, self._values_in_blocks)
        rest = self.gamma, self.gae_lambda, self.reward_scaler, self.clock.ranks
        estimates = from_values(rollout, data["log_prob"], data["value"], next_value, *rest)
        return data | dict(zip(ESTIMATES, estimates, strict=True)) | {"obs": obs}

    def _values_in_blocks(self, obs: Observation) -> Tensor:
        return blocks.joined(self._judge, {"obs": obs}, len(next(iter(obs.values()))))["value"]

    def _judge(self, block: Batch) -> Metrics:
        features = self.policy.encode(block["obs"])
        found = {"value": self._value(block["obs"], features)}
        if "action" in block:
            pi = self.policy.distribution(features, block["obs"])
            found |= {"log_prob": pi.log_prob(block["action"]), "params": pi.params}
        return found

    def _updates_in_blocks(self, data: Batch) -> Iterator[Metrics]:
        """Only the steps' numbers are shuffled. Each block fetches its own, straight into the cache."""
        numbers = torch.arange(data["weight"].numel()).view_as(data["weight"])
        few = {"number": numbers, "weight": data["weight"], "advantage": data["advantage"]}
        gradients = partial(self._compiled(self._block_gradients), merge_steps(data))
        for minibatch in self.minibatches(few):
            sums = blocks.summed(gradients, self._weighed(minibatch), len(minibatch["weight"]))
            yield self.learn(self._apply_gradients, sums)

    def _block_gradients(self, steps: Batch, block: Batch) -> Metrics:
        block = each(partial(torch.index_select, dim=0, index=block["number"]), steps) | block
        loss, means = self._objective(self.policy.encode(block["obs"]), block)
        return self._gradients_of(loss, self.optimizer) | {"means": means}

    def _apply_gradients(self, sums: Metrics) -> Metrics:
        return self._descend(loss_with(sums, self.optimizer), sums["means"].clone())
