"""One algorithm a file."""

from lightning_rl.algorithms.dqn import DQN
from lightning_rl.algorithms.dreamer import DreamerV3
from lightning_rl.algorithms.policy_gradient import PolicyGradient
from lightning_rl.algorithms.ppo import PPO
from lightning_rl.algorithms.sac import SAC
from lightning_rl.algorithms.td3 import TD3

__all__ = ["DQN", "PPO", "SAC", "TD3", "DreamerV3", "PolicyGradient"]
