"""Networks that say how far apart two observations are, and how to get from one to the other."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lightning_rl.functional.distributions import MixedDistribution
from lightning_rl.functional.tensors import Observation
from lightning_rl.networks.embedding import ActionHead, Embedding
from lightning_rl.spaces import Spaces


class DistanceNetwork(nn.Module):
    """A Siamese classifier: P(far) = σ(‖e(a) − e(b)‖² − offset).

    Unlike an MLP on both embeddings, this cannot depend on their order, holds an unseen observation near
    to itself, and compares one with a whole memory for next to nothing.
    """

    def __init__(self, spaces: Spaces, hidden: Sequence[int], features: int) -> None:
        super().__init__()
        self.embedding = Embedding(spaces, hidden, features)
        self.offset = nn.Parameter(torch.tensor(3.0))

    def logit(self, a: Tensor, b: Tensor) -> Tensor:
        """From embeddings."""
        return (a - b).square().sum(-1) - self.offset

    def forward(self, a: Observation, b: Observation) -> Tensor:
        return self.logit(self.embedding(a), self.embedding(b)).sigmoid()


class LocomotionNetwork(nn.Module):
    """The action that leads from the current observation toward a nearby goal (Savinov et al., 2018)."""

    def __init__(self, spaces: Spaces, hidden: Sequence[int], features: int) -> None:
        super().__init__()
        self.embedding = Embedding(spaces, hidden, features)
        self.head = ActionHead(spaces, [3 * features, *hidden])

    def steer(self, previous: Tensor, current: Tensor, goal: Tensor, obs: Observation) -> MixedDistribution:
        """From embeddings. `obs` is the current observation, for its action mask."""
        return self.head(torch.cat([previous - current, current, goal - current], -1), obs)

    def forward(self, previous: Observation, current: Observation, goal: Observation) -> MixedDistribution:
        return self.steer(self.embedding(previous), self.embedding(current), self.embedding(goal), current)
