"""A whole algorithm in one file: advantage actor-critic (Mnih et al., arXiv 1602.01783).

python run.py --model examples/a2c.py:A2C --data.env CartPole-v1
"""

from typing import Any

from torch import Tensor

from lightning_rl import Algorithm
from lightning_rl.kit import MLP, Adam, Needs, Rollout, Spaces, StochasticPolicy, judge, weighted_mean


class A2C(Algorithm):
    """One gradient step on each short rollout.

    Args:
        lr: Adam's learning rate.
        gamma: The discount.
    """

    policy: StochasticPolicy

    def __init__(self, lr: float = 2e-3, gamma: float = 0.98, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.needs = Needs(num_envs=8, round_steps=64)
        self.lr, self.gamma = lr, gamma

    def build(self, spaces: Spaces) -> None:
        self.policy = StochasticPolicy(spaces, [64, 64], "tanh", **self.policy_options)
        self.critic = MLP([self.policy.features, 64, 64, 1], "tanh")

    def configure_optimizers(self) -> Any:
        self.optimizer = Adam(self.own_parameters(), self.lr)
        return self.optimizer

    def update(self, batch: Rollout) -> None:
        judged = judge(batch, self.policy, self.critic, self.gamma, lam=1.0)
        obs = {name: part.flatten(0, 1) for name, part in judged.obs.items()}
        steps = (batch.action, judged.advantage, judged.target, batch.valid.float())
        self.learn(self.step, obs, *(part.flatten(0, 1) for part in steps))

    def step(
        self, obs: dict[str, Tensor], action: Tensor, advantage: Tensor, target: Tensor, weight: Tensor
    ) -> dict[str, Tensor]:
        features = self.policy.encode(obs)
        actor = -advantage * self.policy.distribution(features, obs).log_prob(action)
        critic = (self.critic(features).squeeze(-1) - target).square()
        return {"loss/total": self.minimize(weighted_mean(actor + 0.5 * critic, weight), self.optimizer)}
