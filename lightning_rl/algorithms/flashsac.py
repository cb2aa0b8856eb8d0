"""FlashSAC (Holiday Robotics, github.com/Holiday-Robot/FlashSAC)."""

import math
from typing import Annotated, Any

import torch
from torch import Tensor

from lightning_rl.algorithms.soft import BatchNormed, NormedBatch, Tried
from lightning_rl.config.schema import Count, Positive, Proportion, between, check_options
from lightning_rl.core.algorithm import Metrics
from lightning_rl.core.batches import ReplayNeeds, Rollout, Transitions
from lightning_rl.core.compiling import Payoff
from lightning_rl.functional.losses import project_onto_atoms, td_target
from lightning_rl.functional.schedules import Schedule
from lightning_rl.functional.tensors import Observation
from lightning_rl.functional.two_hot import cross_entropy
from lightning_rl.networks.batch_normed import UnitResidualNetwork
from lightning_rl.networks.mlp import follow, frozen_copy
from lightning_rl.networks.normalizers import RewardScaler
from lightning_rl.policies.unit_residual import UnitResidualPolicy
from lightning_rl.spaces import Spaces

CRITICS = 2
#: The atoms span ± this, and rewards are scaled so that returns do.
LIMIT = 5.0
#: How many times a batch's mean return must fit, and the most steps that it is summed over.
HEADROOM, MAX_HORIZON = 2, 1000


class FlashSAC(BatchNormed):
    """SAC with distributional critics and bounded norms, for continuous actions with finite bounds.

    The norms of its weights, activations and targets are all bounded. Its networks are residual, so it has
    `width`, `critic_width` and `blocks` instead of `hidden` and `critic_hidden`.

    Args:
        lr: Adam's initial learning rate, for the actor, the critics and the temperature.
        gamma: The discount factor γ.
        tau: The target critics move this fraction of the way to the critics in each update (Polyak
            averaging).
        batch_size: The number of transitions in each update.
        n_step: The number of rewards that are summed before the target bootstraps (n-step returns).
        policy_delay: The number of critic updates for each update of the actor.
        temperature: The initial weight α of the entropy term, which is then learned.
        target_std: Sets the target entropy to that of a Gaussian with this standard deviation in each action
            dimension.
        noise_hold: Each sample of exploration noise is reused for a random number of steps, up to this many.
        width: The width of the actor.
        critic_width: The width of each critic.
        blocks: The number of residual blocks in each network.
        atoms: The number of support points of a critic's distribution over returns. Its logits stay within
            about ±√`critic_width`, so a narrow critic needs fewer.
        lr_schedule: How the learning rate changes over the budget. `linear` and `cosine` take it to half of
            its initial value.
    """

    fixed_options = BatchNormed.fixed_options - {"hidden", "activation", "auto_temperature"}
    fixed_options |= {"noise_hold", "width", "critic_width", "blocks", "atoms"}
    compiling_pays = Payoff(cost=150, per_update=2e-2)
    policy: UnitResidualPolicy
    support: Tensor
    #: The largest size of any discounted return so far.
    largest_return: Tensor
    _final_lr_share = 0.5

    def __init__(
        self,
        lr: Positive = 3e-4,
        gamma: Proportion = 0.99,
        tau: Annotated[Positive, between(0, 1)] = 0.01,
        batch_size: NormedBatch = 512,
        n_step: Count = 1,
        policy_delay: Count = 2,
        temperature: Positive = 0.01,
        target_std: Annotated[Positive, between(0, 0.45)] = 0.15,
        noise_hold: Annotated[int, between(1, 1000)] = 16,
        width: Count = 128,
        critic_width: Count = 256,
        blocks: Annotated[int, between(1, 100)] = 2,
        atoms: Annotated[int, between(2, 10_000)] = 101,
        lr_schedule: Schedule = "cosine",
        **kwargs: Any,
    ) -> None:
        check_options(FlashSAC, "model", locals())
        # `critic_width` takes the place of `critic_hidden`, which is no option once it has a value here.
        super().__init__(lr_schedule=lr_schedule, critic_hidden=None, **kwargs)
        replay = ReplayNeeds(batch_size, gamma, n_step, warmup_steps=1000)
        self._set_up(replay, lr, policy_delay, temperature, learned=True)
        self.tau, self.target_std, self.noise_hold = tau, target_std, noise_hold
        self.width, self.critic_width, self.blocks = width, critic_width, blocks
        self.reward_scaler = RewardScaler(gamma)
        self.register_buffer("support", torch.linspace(-LIMIT, LIMIT, atoms), persistent=False)
        self.register_buffer("largest_return", torch.tensor(0.0))

    def build(self, spaces: Spaces) -> None:
        self.policy = UnitResidualPolicy(
            spaces, self.width, self.blocks, self.noise_hold, **self.policy_options
        )
        self.build_critic_input(spaces)
        self.critics = self._new_critics()
        self.target_encoder = frozen_copy(self.valuing.encoder)
        self.target_critics = frozen_copy(self.critics)
        self.entropy_goal = spaces.continuous * math.log(self.target_std * math.sqrt(2 * math.pi * math.e))

    def _new_critics(self) -> UnitResidualNetwork:
        inputs = self.valuing.features + self.policy.size
        return UnitResidualNetwork(inputs, self.critic_width, self.blocks, len(self.support), CRITICS)

    def reset_critic(self) -> None:
        self.restart(self.critics, self._new_critics())
        follow(self.target_critics, self.critics, 1.0)
        self.restart(self.reward_scaler, RewardScaler(self.reward_scaler.gamma))
        self.largest_return.zero_()

    def _observe(self, rollout: Rollout) -> None:
        super()._observe(rollout)
        reward, ended = rollout.reward.to(self.device), rollout.terminated.to(self.device)
        # Returns run on through time limits, or the values of short episodes would lie beyond the atoms.
        anew = torch.cat([torch.zeros_like(ended[:1]), ended[:-1]])
        self._cover(self.reward_scaler.observe(reward, anew, self.clock.ranks))
        self.reward_scaler.running *= ~ended[-1]

    def _cover(self, returns: Tensor) -> None:
        """The ranks' mean stands in for their largest, and `train/beyond_atoms` shows what that cuts off."""
        self.largest_return.clamp_(min=self.clock.ranks.mean(returns.abs().max()))

    def scale(self, reward: Tensor) -> Tensor:
        """Divided by the spread of the return, or by more if some return would lie beyond the atoms."""
        return reward / torch.maximum(1 / self.reward_scaler.returns.scale, self.largest_return / LIMIT)

    def _cover_replayed(self, batch: Transitions) -> None:
        """A data set, a bonus or a new goal pays what no fresh step did. Its mean return is r̄ / (1 − γ̄)."""
        typical = batch.reward.mean() / (1 - batch.discount.mean()).clamp(min=1 / MAX_HORIZON)
        self._cover(torch.cat([batch.reward, HEADROOM * typical[None]]))

    def _improve_critics(self, batch: Transitions) -> tuple[Metrics, Tensor]:
        self._cover_replayed(batch)
        both, obs = self._joined(batch)
        with torch.no_grad():
            slow = self.target_encoder(self.valuing.preprocess(obs))
            chances = _logits(self.target_critics, slow, both.action, True).chunk(2, 1)[1].softmax(-1)
            means = self._mean(chances).unsqueeze(-1)
            lower = torch.where(means[0] <= means[1], chances[0], chances[1])
            reward, discount = self.scale(batch.reward).unsqueeze(-1), batch.discount.unsqueeze(-1)
            values = td_target(reward, discount, self.support + both.bonus.unsqueeze(-1))
            target = project_onto_atoms(values, lower, LIMIT)
        logits = _logits(self.critics, both.features, both.action, True).chunk(2, 1)[0]
        loss = self.minimize(cross_entropy(logits, target).mean(), self.critic_optimizer)
        self.critics.rescale()
        follow(self.target_critics, self.critics, self.tau)
        follow(self.target_encoder, self.valuing.encoder, self.tau)
        return {
            "loss/critic": loss,
            "train/q": self._mean(logits.detach().softmax(-1)).mean(),
            "train/beyond_atoms": (lower * (values.abs() > LIMIT)).sum(-1).mean(),
        }, both.features.chunk(2)[0]

    def _improve_actor(self, obs: Observation, features: Tensor) -> Metrics:
        results = super()._improve_actor(obs, features)
        self.policy.head.rescale()
        return results

    def _value(self, features: Tensor, tried: Tried) -> Tensor:
        return self._mean(_logits(self.critics, features, tried.numbers, False).softmax(-1)).amin(0)

    def _mean(self, chances: Tensor) -> Tensor:
        return (chances * self.support).sum(-1)


def _logits(critics: UnitResidualNetwork, features: Tensor, action: Tensor, learning: bool) -> Tensor:
    return critics(torch.cat([features, action], -1).expand(CRITICS, -1, -1), learning)
