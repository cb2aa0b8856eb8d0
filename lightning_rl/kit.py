"""The public parts for writing an algorithm, a bonus or a callback of your own."""

from lightning_rl.algorithms.advantages import estimate_advantages as judge
from lightning_rl.core.adam import Adam
from lightning_rl.core.batches import Needs, ReplayNeeds, Rollout, Round, Transitions
from lightning_rl.core.bonus import Bonus
from lightning_rl.functional.losses import td_target, weighted_mean
from lightning_rl.networks.mlp import MLP, Critics, follow, frozen_copy
from lightning_rl.policies.deterministic import DeterministicPolicy
from lightning_rl.policies.greedy import GreedyPolicy
from lightning_rl.policies.squashed_gaussian import SquashedGaussianPolicy
from lightning_rl.policies.stochastic import StochasticPolicy
from lightning_rl.spaces import Spaces

__all__ = [
    "MLP",
    "Adam",
    "Bonus",
    "Critics",
    "DeterministicPolicy",
    "GreedyPolicy",
    "Needs",
    "ReplayNeeds",
    "Rollout",
    "Round",
    "Spaces",
    "SquashedGaussianPolicy",
    "StochasticPolicy",
    "Transitions",
    "follow",
    "frozen_copy",
    "judge",
    "td_target",
    "weighted_mean",
]
