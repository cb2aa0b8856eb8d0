"""An extension's own view of single observations, which shares nothing with the policy's."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lightning_rl.functional.distributions import MixedDistribution, forbid
from lightning_rl.functional.tensors import Observation, move, split_rows
from lightning_rl.networks.encoders import ENCODED_AT_ONCE, DefaultEncoder
from lightning_rl.networks.mlp import MLP
from lightning_rl.networks.preprocess import Preprocess
from lightning_rl.spaces import MASK, Spaces


class Tower(nn.Module):
    """From preprocessed inputs to `features` numbers."""

    def __init__(self, shapes: dict[str, tuple[int, ...]], hidden: Sequence[int], features: int) -> None:
        super().__init__()
        self.encoder = DefaultEncoder(shapes)
        with torch.no_grad():
            width = self.encoder({name: torch.zeros(1, *shape) for name, shape in shapes.items()}).shape[1]
        self.head = MLP([width, *hidden, features], "relu", output_gain=1.0)

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        return self.head(self.encoder(inputs))


class Embedding(nn.Module):
    """From raw observations to `features` numbers."""

    def __init__(self, spaces: Spaces, hidden: Sequence[int], features: int) -> None:
        super().__init__()
        self.preprocess = Preprocess(spaces, 1, normalize=True)
        self.tower = Tower(self.preprocess.shapes, hidden, features)

    def forward(self, obs: Observation) -> Tensor:
        return self.tower(self.preprocess(obs))

    @torch.no_grad()
    def of_many(self, obs: Observation) -> Tensor:
        """For any number of observations, on any device."""
        device = next(self.parameters()).device
        return torch.cat([self(move(part, device)) for part in split_rows(obs, ENCODED_AT_ONCE)])


class ActionHead(nn.Module):
    """A distribution over the actions that `obs` allows, for models that guess which was taken."""

    def __init__(self, spaces: Spaces, sizes: Sequence[int]) -> None:
        super().__init__()
        self.continuous, self.choices, self.masked = spaces.continuous, spaces.choices, spaces.masked
        self.layers = MLP([*sizes, self.continuous + sum(self.choices)], "relu")

    def forward(self, features: Tensor, obs: Observation) -> MixedDistribution:
        mean, logits = self.layers(features).split([self.continuous, sum(self.choices)], -1)
        logits = forbid(logits, obs[MASK] if self.masked else None)
        # A fixed spread makes the loss of continuous actions a squared error.
        params = torch.cat([mean, torch.zeros_like(mean), logits], -1)
        return MixedDistribution(params, self.continuous, self.choices)
