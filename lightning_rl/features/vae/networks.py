"""A variational autoencoder's two halves."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from lightning_rl.functional.gaussians import Gaussian, gaussian_kl
from lightning_rl.networks.mlp import MLP

Shape = tuple[int, ...]
#: The default convolutions halve an image until its shorter side is about this.
SMALLEST_SIDE = 4
MAX_WIDTH = 64
LOG_VAR_RANGE = (-20.0, 5.0)


def vae_options(
    latents: int, channels: Sequence[int] | None, hidden: Sequence[int], keys: Sequence[str] | None
) -> dict[str, Any]:
    """A policy's `vae` option, from a user's."""
    return {
        "latents": latents,
        "channels": None if channels is None else list(channels),
        "hidden": list(hidden),
        "keys": [keys] if isinstance(keys, str) else list(keys or ()) or None,
    }


class VAEEncoder(nn.Module):
    """q(z | x): a convolution for each of `channels`, which halves an image, then an MLP."""

    def __init__(
        self, shape: Shape, latents: int, channels: Sequence[int] | None, hidden: Sequence[int]
    ) -> None:
        super().__init__()
        if len(shape) == 1:
            channels = []
        elif channels is None:
            halvings = max(int(math.log2(min(shape[1:]) / SMALLEST_SIDE)), 1)
            channels = [min(16 * 2**stage, MAX_WIDTH) for stage in range(halvings)]
        self.shape, self.latents, self.hidden, self.widths = shape, latents, hidden, [shape[0], *channels]
        #: The shape after the convolutions.
        self.inner = (self.widths[-1], *(math.ceil(side / 2 ** len(channels)) for side in shape[1:]))
        self.convolutions = nn.ModuleList(
            nn.Conv2d(*pair, 3, 2, 1) for pair in itertools.pairwise(self.widths)
        )
        self.mlp = MLP([math.prod(self.inner), *hidden, 2 * latents], "silu")

    def forward(self, x: Tensor) -> Gaussian:
        for convolution in self.convolutions:
            x = F.silu(convolution(x))
        mean, log_var = self.mlp(x.flatten(1)).chunk(2, -1)
        return Gaussian(mean, log_var.clamp(*LOG_VAR_RANGE))


class VAEDecoder(nn.Module):
    """p(x | z), as an encoder's mirror: Bernoulli in an image's pixels, or a unit Gaussian in a vector."""

    def __init__(self, encoder: VAEEncoder) -> None:
        super().__init__()
        self.shape, self.inner, self.is_image = encoder.shape, encoder.inner, len(encoder.shape) == 3
        self.mlp = MLP([encoder.latents, *encoder.hidden[::-1], math.prod(self.inner)], "silu")
        pairs = itertools.pairwise(encoder.widths[::-1])
        self.convolutions = nn.ModuleList(nn.ConvTranspose2d(*pair, 4, 2, 1) for pair in pairs)

    def forward(self, z: Tensor) -> Tensor:
        """An image's logits, or a vector's mean."""
        x = self.mlp(z).reshape(-1, *self.inner)
        for convolution in self.convolutions:
            x = convolution(F.silu(x))
        # Odd sides were rounded up on the way down.
        return x[..., : self.shape[1], : self.shape[2]].float() if self.is_image else x

    def mean(self, z: Tensor) -> Tensor:
        return self(z).sigmoid() if self.is_image else self(z)

    def surprise(self, z: Tensor, x: Tensor) -> Tensor:
        """−log p(x | z) of each example, up to a constant."""
        if self.is_image:
            return F.binary_cross_entropy_with_logits(self(z), x, reduction="none").flatten(1).sum(1)
        return 0.5 * (self(z) - x).square().sum(1)


def elbo_terms(posterior: Gaussian, decoder: VAEDecoder, x: Tensor) -> tuple[Tensor, Tensor]:
    """The batch's means of −log p(x | z) for z ~ q(z | x), and of KL(q(z | x) ‖ N(0, I))."""
    return decoder.surprise(posterior.sample(), x).mean(), gaussian_kl(posterior).mean()
