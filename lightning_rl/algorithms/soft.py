"""What SAC, TQC, CrossQ and FlashSAC share: the actor's update and the temperature. Their critics differ."""

import math
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_rl.config.schema import at_least
from lightning_rl.core.actor_critic import ActorCritic
from lightning_rl.core.adam import Adam
from lightning_rl.core.algorithm import Metrics
from lightning_rl.core.batches import Needs, ReplayNeeds, Transitions
from lightning_rl.core.compiling import Payoff
from lightning_rl.functional.distributions import squashed_gaussian
from lightning_rl.functional.tensors import Observation, each
from lightning_rl.policies.noisy import squashing_refusal
from lightning_rl.policies.squashed_gaussian import SquashedGaussianPolicy
from lightning_rl.spaces import Spaces

#: One row has no spread.
NormedBatch = Annotated[int, at_least(2)]


class Tried(NamedTuple):
    """What the policy would do in each row of a batch."""

    #: One draw of the action's numbers.
    numbers: Tensor
    #: As [batch, kind], where the kinds are the numbers and the choices, if the action has them.
    entropy: Tensor
    #: Of each combination of choices.
    chances: Tensor | None = None


class Joined(NamedTuple):
    """A batch's (s, a) above its (s′, a′), so that a batch norm sees both."""

    features: Tensor
    action: Tensor
    #: The entropy's worth at s′.
    bonus: Tensor


class SoftActorCritic(ActorCritic):
    """A subclass builds `policy` and `critics`, and supplies `_improve_critics`, `_try` and `_value`."""

    fixed_options = ActorCritic.fixed_options | {"temperature", "auto_temperature"}
    compiling_pays = Payoff(cost=50, per_update=3e-3)
    policy: SquashedGaussianPolicy
    critics: Any
    log_alpha: Tensor
    #: For the action's numbers.
    entropy_goal: float
    _betas = (0.9, 0.999)

    def _set_up(self, replay: ReplayNeeds, lr: float, delay: int, temperature: float, learned: bool) -> None:
        self.needs = Needs(num_envs=1, round_steps=1, replay=replay)
        self.lr, self._policy_delay = lr, delay
        if learned:
            self.log_alpha = nn.Parameter(torch.tensor(math.log(temperature)))
        else:  # Not saved, or a warm start would overwrite the option.
            self.register_buffer("log_alpha", torch.tensor(math.log(temperature)), persistent=False)

    @classmethod
    def refusal(cls, spaces: Spaces) -> str | None:
        return squashing_refusal(spaces)

    def configure_optimizers(self) -> Any:
        valuing = [*self.valuing.encoder.parameters(), *self.critics.parameters()]
        acting = [*self.policy.head.parameters(), self.log_alpha, *self.actor_encoder_parameters()]
        self.critic_optimizer = Adam(valuing, self.lr, self._betas)
        self.actor_optimizer = Adam(acting, self.lr, self._betas)
        return [self.critic_optimizer, self.actor_optimizer]

    def update(self, batch: Transitions) -> None:
        self.learn(self._critics_alone if (self.clock.updates + 1) % self._policy_delay else self.step, batch)

    def step(self, batch: Transitions) -> Metrics:
        results, features = self._improve_critics(batch)
        return results | self._improve_actor(batch.obs, features.detach())

    def _critics_alone(self, batch: Transitions) -> Metrics:
        return self._improve_critics(batch)[0]

    def _improve_critics(self, batch: Transitions) -> tuple[Metrics, Tensor]:
        """Take their step. Also returns their features of `batch.obs`."""
        raise NotImplementedError

    def _try(self, features: Tensor, obs: Observation, learning: bool = False) -> Tried:
        """From the actor's features. It is `learning` in its own loss, and not in the critics' targets."""
        raise NotImplementedError

    def _value(self, features: Tensor, tried: Tried) -> Tensor:
        """What the actor maximises beside its entropy, for each row."""
        raise NotImplementedError

    def _improve_actor(self, obs: Observation, features: Tensor) -> Metrics:
        tried = self._try(self.actor_features(obs, features), obs, learning=True)
        actor_loss = -(self._bonus(tried) + self._value(features, tried)).mean()
        entropy, alpha = tried.entropy.detach().mean(0), self.log_alpha.detach().exp()
        temperature_loss = (self.log_alpha * (entropy - self._entropy_goals(obs))).sum()
        self.minimize(actor_loss + temperature_loss, self.actor_optimizer)
        results = {"loss/actor": actor_loss.detach(), "train/entropy": entropy.sum()}
        return results | dict(
            zip(("train/temperature", "train/choice_temperature"), alpha.flatten(), strict=False)
        )

    def _entropy_goals(self, obs: Observation) -> Tensor | float:
        return self.entropy_goal

    def _bonus(self, tried: Tried) -> Tensor:
        return (self.log_alpha.detach().exp() * tried.entropy).sum(-1)


class BatchNormed(SoftActorCritic):
    """For networks with batch norms, whose statistics move only in the passes that they learn from."""

    def _try(self, features: Tensor, obs: Observation, learning: bool = False) -> Tried:
        mean, log_std = self.policy.read(self.policy.head(features, learning))
        numbers, log_prob = squashed_gaussian(mean, log_std, torch.randn(mean.shape, device=mean.device))
        return Tried(numbers, -log_prob.unsqueeze(-1))

    def _joined(self, batch: Transitions) -> tuple[Joined, Observation]:
        """With the observations, for a target's encoder."""
        obs = each(lambda now, later: torch.cat([now, later]), batch.obs, batch.next_obs)
        features = self.valuing.encode(obs)
        with torch.no_grad():
            shared = self.critic_input is None
            seen = features.chunk(2)[1] if shared else self.policy.encode(batch.next_obs)
            tried = self._try(seen, batch.next_obs)
        return Joined(features, torch.cat([batch.action, tried.numbers]), self._bonus(tried)), obs
