"""The recurrent state-space model of DreamerV3.

TorchRL's computes the prior at every step, which acting has no use for and which slows learning by a third.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchrl.modules import DreamerV3MLP

from lightning_rl.algorithms.dreamer.latents import mixed_softmax, sample_one_hot
from lightning_rl.backend.scan import scan

BLOCKS = 8
NORM_EPS = 1e-4


def _weights(*shape: int, fan_in: int) -> nn.Parameter:
    std = 1.1368 / fan_in**0.5  # Makes up for the cut tails.
    return nn.Parameter(nn.init.trunc_normal_(torch.empty(shape), std=std, a=-2 * std, b=2 * std))


def _by_block(x: Tensor, weight: Tensor) -> Tensor:
    """[batch, blocks · inputs] times [blocks, inputs, outputs], as [batch, blocks, outputs]."""
    # Contiguous, or the compiler's choice of strides breaks the views that follow.
    return torch.bmm(x.unflatten(-1, (BLOCKS, -1)).transpose(0, 1), weight).transpose(0, 1).contiguous()


class BlockGRU(nn.Module):
    """A GRU whose recurrent weights are block-diagonal. The blocks meet only in its dense inputs."""

    def __init__(self, inputs: int, size: int) -> None:
        super().__init__()
        block, fan_in = size // BLOCKS, size + BLOCKS * inputs
        self.input_weight = _weights(size, inputs, fan_in=fan_in)
        self.state_weight = _weights(BLOCKS, block, block, fan_in=fan_in)
        self.bias = nn.Parameter(torch.zeros(size))
        self.norm = nn.RMSNorm(size, NORM_EPS)
        self.gate_weight = _weights(BLOCKS, block, 3 * block, fan_in=size)
        self.gate_bias = nn.Parameter(torch.zeros(BLOCKS, 3 * block))

    def forward(self, x: Tensor, state: Tensor) -> Tensor:
        x = F.linear(x, self.input_weight, self.bias) + _by_block(state, self.state_weight).flatten(1)
        gates = _by_block(F.silu(self.norm(x.float())), self.gate_weight) + self.gate_bias
        reset, candidate, update = gates.chunk(3, -1)
        candidate = (reset.sigmoid() * candidate).tanh()
        return torch.lerp(state.unflatten(-1, (BLOCKS, -1)), candidate, (update - 1).sigmoid()).flatten(1)


class RSSM(nn.Module):
    """The sequence model hₜ = f(hₜ₋₁, zₜ₋₁, aₜ₋₁) and the posterior q(zₜ | hₜ, xₜ): what acting needs.

    A latent state is one vector: h, then the one-hot z. The prior is the world model's.
    """

    def __init__(self, features: int, actions: int, deter: int, hidden: int, latents: int, classes: int):
        super().__init__()
        self.parts, self.shape = [deter, latents * classes], (latents, classes)
        self.size = sum(self.parts)
        self.read_deter, self.read_stoch, self.read_action = (
            DreamerV3MLP(width, None, 1, hidden) for width in (*self.parts, actions)
        )
        self.gru = BlockGRU(3 * hidden, deter)
        self.posterior = DreamerV3MLP(deter + features, latents * classes, 1, hidden)

    def advance(self, latent: Tensor, action: Tensor) -> Tensor:
        """The next h."""
        deter, stoch = latent.split(self.parts, -1)
        inputs = [self.read_deter(deter), self.read_stoch(stoch), self.read_action(action)]
        return self.gru(torch.cat(inputs, -1), deter)

    def probabilities(self, logits: Tensor) -> Tensor:
        return mixed_softmax(logits.unflatten(-1, self.shape))

    def noise(self, like: Tensor) -> Tensor:
        """What sampling z takes, for each vector in `like`."""
        return torch.rand((*like.shape[:-1], self.shape[0]), device=like.device)

    def forward(
        self, latent: Tensor, features: Tensor, action: Tensor, first: Tensor, noise: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The next state and its posterior, given an observation's features and the action that led to it.

        At a `first` step, the earlier state and action count as zero. Without `noise`, z is its mean.
        """
        goes_on = 1 - first.float().unsqueeze(-1)
        deter = self.advance(latent * goes_on, action * goes_on)
        posterior = self.probabilities(self.posterior(deter, features))
        stoch = posterior if noise is None else sample_one_hot(posterior, noise)
        return torch.cat([deter, stoch.flatten(1)], -1), posterior

    def observe(self, latent: Tensor, features: Tensor, action: Tensor, first: Tensor) -> Sequence[Tensor]:
        """The states and posteriors along [time, batch, ...] sequences, from `latent` on."""
        return scan(self, latent, [features, action, first.float(), self.noise(features)], self.parameters())
