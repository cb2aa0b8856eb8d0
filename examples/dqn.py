"""A whole algorithm with replay in one file: plain deep Q-learning (Mnih et al., 2015).

python run.py --model examples/dqn.py:PlainDQN --data.env CartPole-v1
"""

from typing import Any

import torch
from torch import Tensor

from lightning_rl import Algorithm
from lightning_rl.kit import Adam, GreedyPolicy, Needs, ReplayNeeds, Spaces, Transitions, follow, frozen_copy


class PlainDQN(Algorithm):
    """Q-learning against a slow copy of the network.

    Args:
        lr: Adam's learning rate.
        gamma: The discount.
    """

    policy: GreedyPolicy

    def __init__(self, lr: float = 2e-3, gamma: float = 0.98, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        replay = ReplayNeeds(batch_size=64, gamma=gamma, updates_per_step=0.5)
        self.needs, self.lr = Needs(num_envs=1, round_steps=16, replay=replay), lr

    @classmethod
    def refusal(cls, spaces: Spaces) -> str | None:
        return "it needs discrete actions. Use SAC." if spaces.continuous else None

    def build(self, spaces: Spaces) -> None:
        self.policy = GreedyPolicy(spaces, [64, 64], "relu", dueling=False, **self.policy_options)
        self.policy.epsilon.fill_(0.1)
        self.slow_head = frozen_copy(self.policy.head)

    def configure_optimizers(self) -> Any:
        self.optimizer = Adam(self.policy.parameters(), self.lr)
        return self.optimizer

    def update(self, batch: Transitions) -> None:
        self.learn(self.step, batch)

    def step(self, batch: Transitions) -> dict[str, Tensor]:
        policy = self.policy
        with torch.no_grad():
            next_q = policy.allowed(self.slow_head(policy.encode(batch.next_obs)), batch.next_obs)
            target = batch.reward + batch.discount * next_q.amax(-1)
        q = policy.head(policy.encode(batch.obs)).gather(-1, policy.index(batch.action)).squeeze(-1)
        loss = self.minimize((q - target).square().mean(), self.optimizer)
        follow(self.slow_head, policy.head, 0.02)
        return {"loss/q": loss}
