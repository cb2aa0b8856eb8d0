"""DreamerV3: an actor and a critic trained inside a learned world model (Hafner et al., arXiv 2301.04104)."""

from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torchrl.modules import DreamerV3MLP

from lightning_rl.algorithms.dreamer.codec import targets
from lightning_rl.algorithms.dreamer.laprop import LaProp
from lightning_rl.algorithms.dreamer.latents import kl_divergence, kl_losses
from lightning_rl.algorithms.dreamer.policy import LatentPolicy
from lightning_rl.algorithms.dreamer.rssm import BLOCKS
from lightning_rl.algorithms.dreamer.world_model import SIZES, WorldModel
from lightning_rl.backend.scan import scan
from lightning_rl.config.schema import (
    Count,
    NonNegative,
    Positive,
    Proportion,
    Rule,
    Whole,
    at_least,
    at_most,
    check_options,
    one_of,
)
from lightning_rl.core.algorithm import Algorithm, Metrics
from lightning_rl.core.batches import Needs, ReplayNeeds
from lightning_rl.core.compiling import Payoff
from lightning_rl.data.replay.sequences import Sequences
from lightning_rl.errors import ConfigError
from lightning_rl.functional.moments import percentiles
from lightning_rl.functional.returns import lambda_return
from lightning_rl.functional.tensors import merge_steps
from lightning_rl.functional.two_hot import cross_entropy, make_bins, two_hot, two_hot_mean
from lightning_rl.networks.mlp import follow, frozen_copy
from lightning_rl.spaces import MASK, Spaces

#: Each loss's weight where it is not 1.
WEIGHTS = {"representation": 0.1, "replay_critic": 0.3}
SLOW_CRITIC_RATE = 0.02
RETURN_RANGE_RATE = 0.01
#: Replayed steps per environment step.
DEFAULT_RATIO = 32
IN_BLOCKS = Rule(f"a multiple of {BLOCKS}", lambda units: units % BLOCKS == 0)
POLICY_SIZES = ("deter", "hidden", "latents", "classes", "layers", "depth")


class Outcome(NamedTuple):
    """One pass over a batch."""

    losses: Metrics
    statistics: Metrics
    #: The posterior states, as [time, batch, size].
    latent: Tensor
    #: The 5th and 95th percentile of the imagined returns.
    return_range: Tensor


class DreamerV3(Algorithm):
    """DreamerV3, for any observations, and for discrete, continuous or mixed actions with finite bounds.

    It learns a world model from replayed sequences, and trains its actor and critic on imagined ones. It has
    a memory and reads the whole observation, so it refuses `frame_stack` and `actor_obs`.

    Args:
        size: The model's size, which sets the defaults of several other options. `cpu` is small enough for a
            CPU. The rest are the published sizes, named by their number of parameters.
        lr: The learning rate of all networks. Default: set by `size`.
        lr_warmup: The number of updates over which the learning rate rises from 0. Default: set by `size`.
        batch_size: The number of sequences in each update.
        length: The number of steps in each replayed sequence. Default: set by `size`.
        horizon: The number of steps that are imagined from each replayed state.
        gamma: The discount factor γ.
        return_lambda: The λ of the λ-returns.
        entropy_coef: The weight of the actor's entropy bonus.
        deter: The size of the deterministic recurrent state. Default: set by `size`.
        hidden: The width of the other hidden layers. Default: set by `size`.
        layers: The number of hidden layers in the actor, the critic, and the encoder and decoder of vector
            observations. Default: set by `size`.
        latents: The number of categorical variables in the stochastic state. Default: set by `size`.
        classes: The number of values that each categorical variable can take. Default: set by `size`.
        depth: The base number of channels, of which each convolution has a multiple. Default: set by `size`.
        bins: The number of bins in the predicted distributions of rewards and values. Default: set by `size`.
    """

    fixed_options = Algorithm.fixed_options | {"size", "bins", "length", *POLICY_SIZES}
    compiling_pays = Payoff(cost=120, per_update=0.07)
    policy: LatentPolicy
    bins: Tensor
    return_range: Tensor

    def __init__(
        self,
        size: Annotated[str, one_of(SIZES)] = "cpu",
        lr: Positive | None = None,
        lr_warmup: Whole | None = None,
        batch_size: Count = 16,
        length: Annotated[int, at_least(2)] | None = None,
        horizon: Annotated[Count, at_most(1000)] = 15,
        gamma: Proportion = 0.997,
        return_lambda: Proportion = 0.95,
        entropy_coef: NonNegative = 3e-4,
        deter: Annotated[Count, IN_BLOCKS] | None = None,
        hidden: Count | None = None,
        layers: Annotated[Count, at_most(100)] | None = None,
        latents: Count | None = None,
        classes: Annotated[int, at_least(2)] | None = None,
        depth: Count | None = None,
        bins: Annotated[int, at_least(2)] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_options(DreamerV3, "model", locals())
        if self.frame_stack > 1:
            raise ConfigError("DreamerV3 remembers earlier frames itself. Leave out --model.frame_stack.")
        given = {name: self.hparams[name] for name in SIZES[size]._fields if self.hparams[name] is not None}
        self.size = chosen = SIZES[size]._replace(**given)
        replay = ReplayNeeds(
            batch_size,
            gamma,
            buffer_size=5_000_000,
            warmup_steps=batch_size * chosen.length,
            updates_per_step=DEFAULT_RATIO / (batch_size * chosen.length),
            length=chosen.length,
            latent_size=chosen.deter + chosen.latents * chosen.classes,
        )
        self.needs = Needs(num_envs=4, round_steps=16, replay=replay)
        self.horizon, self.gamma, self.return_lambda = horizon, gamma, return_lambda
        self.entropy_coef = entropy_coef
        self.register_buffer("bins", make_bins(chosen.bins), persistent=False)
        self.register_buffer("return_range", torch.zeros(2))

    @classmethod
    def refusal(cls, spaces: Spaces) -> str | None:
        if all(leaf.kind == "discrete" or leaf.bounded.all() for leaf in spaces.action.leaves):
            return None
        return "its actions need finite bounds. Use PPO, or give the action space bounds."

    def build(self, spaces: Spaces) -> None:
        size = self.size
        dimensions = {name: value for name, value in size._asdict().items() if name in POLICY_SIZES}
        self.policy = LatentPolicy(spaces, **dimensions, **self.policy_options)
        self.world = WorldModel(self.policy, size)
        self.critic = DreamerV3MLP(self.policy.rssm.size, size.bins, size.layers, size.hidden, outscale=0.0)
        self.slow_critic = frozen_copy(self.critic)

    def configure_optimizers(self) -> Any:
        self.optimizer = LaProp(self.own_parameters(), self.size.lr, warmup=self.size.lr_warmup)
        return self.optimizer

    def update(self, batch: Sequences) -> Tensor:
        return self.learn(self.step, batch)["latent"]

    def step(self, batch: Sequences) -> Metrics:
        losses, statistics, latent, return_range = self.assess(batch)
        total = torch.stack([WEIGHTS.get(name, 1.0) * loss for name, loss in losses.items()]).sum()
        self.minimize(total, self.optimizer)
        follow(self.slow_critic, self.critic, SLOW_CRITIC_RATE)
        self.return_range.lerp_(self.clock.ranks.mean(return_range), RETURN_RANGE_RATE)
        metrics = {f"loss/{name}": loss.detach() for name, loss in losses.items()}
        return metrics | {f"train/{name}": value for name, value in statistics.items()} | {"latent": latent}

    def assess(self, batch: Sequences) -> Outcome:
        """Every loss on a batch. Nothing changes but the random generator."""
        latent, losses, kl = self.world_losses(batch)
        start = latent.detach().flatten(0, 1)
        behavior, statistics, returns = self.behavior_losses(start, batch.terminal.flatten())
        losses |= behavior
        losses["replay_critic"] = self.replay_critic_loss(batch, latent, returns[0].view_as(batch.reward))
        return Outcome(losses, statistics | {"kl": kl}, latent.detach(), percentiles(returns, 0.05, 0.95))

    # The world model.

    def observe(self, batch: Sequences) -> tuple[dict[str, Tensor], Tensor, Tensor]:
        """What the decoder should give, the posterior states, and their distributions."""
        world, steps = self.world, batch.reward.shape
        inputs = world.preprocess(merge_steps(batch.obs))
        features = world.encoder(inputs).unflatten(0, steps)
        action = self.policy.action_input(batch.action)
        latent, posterior = world.rssm.observe(batch.latent, features, action, batch.first)
        usual = {name: x.reshape(-1, *world.preprocess.usual_shapes[name]) for name, x in inputs.items()}
        return {name: part.unflatten(0, steps) for name, part in targets(usual).items()}, latent, posterior

    def world_losses(self, batch: Sequences) -> tuple[Tensor, Metrics, Tensor]:
        """The posterior states, the losses, and the KL before its floor."""
        world = self.world
        truth, latent, posterior = self.observe(batch)
        prior, decoded = world.predict(latent), world.decoder(latent)
        dynamics, representation = kl_losses(posterior, prior)
        errors = [(decoded[name] - truth[name]).square().flatten(2).sum(-1) for name in truth]
        losses = {
            "reconstruction": torch.stack(errors).sum(0),
            "reward": cross_entropy(world.reward(latent).float(), two_hot(batch.reward, self.bins)),
            "continue": F.binary_cross_entropy_with_logits(
                world.continuing(latent), (~batch.terminal).float()
            ),
            "dynamics": dynamics,
            "representation": representation,
        }
        if world.mask is not None:
            logits, mask = world.mask(latent).float(), batch.obs[MASK].float()
            losses["mask"] = F.binary_cross_entropy_with_logits(logits, mask, reduction="none").sum(-1)
        kl = kl_divergence(posterior.detach(), prior.detach()).mean()
        return latent, {name: loss.mean() for name, loss in losses.items()}, kl

    # The actor and the critic.

    @torch.no_grad()
    def imagine(self, start: Tensor) -> tuple[Tensor, Tensor]:
        """Follow the actor from each state: `horizon` + 1 states, and the actions between them."""

        def dream(latent: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
            action = self.policy.distribution(latent, self.world.allowed(latent)).sample()
            return self.world.imagine(latent, self.policy.action_input(action)), action

        states, actions = scan(dream, start, [start.new_zeros(self.horizon)], self.own_parameters())
        return torch.cat([start.unsqueeze(0), states]), actions

    def behavior_losses(self, start: Tensor, terminal: Tensor) -> tuple[Metrics, Metrics, Tensor]:
        """The losses, statistics and λ-returns of trajectories imagined from `start`."""
        states, actions = self.imagine(start)
        before, after = states[:-1], states[1:]
        logits = self.critic(before).float()
        with torch.no_grad():
            value = torch.cat([self.expect(logits), self.expect(self.critic(states[-1:]))])
            reward = self.expect(self.world.reward(after))
            discount = self.gamma * self.world.continuing(after).sigmoid()
            returns = lambda_return(reward, discount, value[1:], self.return_lambda)
            # The discounted chance of getting to each state.
            weight = torch.cat([(~terminal).float().unsqueeze(0), discount[:-1]]).cumprod(0)
            scale = (self.return_range[1] - self.return_range[0]).clamp(min=1)
            advantage = (returns - value[:-1]) / scale
        policy = self.policy.distribution(before, self.world.allowed(before))
        entropy = policy.entropy()
        losses = {
            "actor": -(weight * (advantage * policy.log_prob(actions) + self.entropy_coef * entropy)).mean(),
            "critic": (weight * self.critic_loss(logits, before, returns)).mean(),
        }
        statistics = {
            "entropy": entropy.detach().mean(),
            "value": value[0].mean(),
            "imagined_reward": reward.mean(),
            "return_scale": scale,
        }
        return losses, statistics, returns

    def replay_critic_loss(self, batch: Sequences, latent: Tensor, imagined_return: Tensor) -> Tensor:
        """The critic on real rewards, bootstrapped from imagined returns. It also shapes the world model."""
        last = torch.cat([batch.first[1:], torch.ones_like(batch.first[:1])])
        discount, lam = self.gamma * ~batch.terminal[1:], self.return_lambda * ~last[1:]
        returns = lambda_return(batch.reward[1:], discount, imagined_return[1:], lam)
        return (~last[:-1] * self.critic_loss(self.critic(latent[:-1]).float(), latent[:-1], returns)).mean()

    def critic_loss(self, logits: Tensor, latent: Tensor, returns: Tensor) -> Tensor:
        """Toward the returns, and equally toward the slow critic's values."""
        slow = self.expect(self.slow_critic(latent.detach()))
        return cross_entropy(logits, two_hot(returns, self.bins) + two_hot(slow, self.bins))

    def expect(self, logits: Tensor) -> Tensor:
        return two_hot_mean(logits.float(), self.bins)

    # For the report.

    @torch.no_grad()
    def open_loop(self, batch: Sequences, seen: int) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The truth, and the model's version of it when it sees `seen` steps and then only the actions."""
        truth, latent, _ = self.observe(batch)
        states = list(latent[:seen])
        for action in self.policy.action_input(batch.action[seen:]):
            states.append(self.world.imagine(states[-1], action))
        return truth, self.world.decoder(torch.stack(states))
