"""DreamerV3's world model, and the sizes that it comes in."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torchrl.modules import DreamerV3MLP

from lightning_rl.algorithms.dreamer.codec import Decoder
from lightning_rl.algorithms.dreamer.latents import sample_one_hot
from lightning_rl.algorithms.dreamer.policy import LatentPolicy


class Size(NamedTuple):
    """The networks' dimensions, then the training settings that suit them. The defaults are the paper's."""

    deter: int
    hidden: int
    classes: int
    #: The unit of the convolutions' channel counts.
    depth: int
    latents: int = 32
    layers: int = 3
    bins: int = 255
    length: int = 64
    lr: float = 4e-5
    lr_warmup: int = 1000


SIZES = {
    "cpu": Size(64, 64, 8, 4, latents=8, layers=2, bins=63, length=16, lr=1e-3, lr_warmup=20),
    "1m": Size(512, 64, 4, 4),
    "12m": Size(2048, 256, 16, 16),
    "25m": Size(3072, 384, 24, 24),
    "50m": Size(4096, 512, 32, 32),
    "100m": Size(6144, 768, 48, 48),
    "200m": Size(8192, 1024, 64, 64),
    "400m": Size(12288, 1536, 96, 96),
}


class WorldModel(nn.Module):
    """The policy's encoder and RSSM, and the predictions that only learning needs.

    The shared parts are children of both, so `world.*` names every weight of the world model.
    """

    def __init__(self, policy: LatentPolicy, size: Size) -> None:
        super().__init__()
        self.preprocess, self.encoder, self.rssm = policy.preprocess, policy.encoder, policy.rssm
        latent, hidden, spaces = self.rssm.size, size.hidden, policy.spaces
        self.prior = DreamerV3MLP(size.deter, size.latents * size.classes, 2, hidden)
        self.decoder = Decoder(self.preprocess.usual_shapes, latent, hidden, size.layers, size.depth)
        self.reward = DreamerV3MLP(latent, size.bins, 1, hidden, outscale=0.0)
        self.proceed = DreamerV3MLP(latent, 1, 1, hidden)
        # No environment says which actions an imagined state allows, so that is predicted too.
        self.mask = DreamerV3MLP(latent, sum(spaces.choices), 1, hidden) if spaces.masked else None

    def predict(self, latent: Tensor) -> Tensor:
        """The prior p(z | h), for the h of these states."""
        return self.rssm.probabilities(self.prior(latent[..., : self.rssm.parts[0]]))

    def imagine(self, latent: Tensor, action: Tensor) -> Tensor:
        """A sample of the next state, with nothing observed."""
        deter = self.rssm.advance(latent, action)
        return torch.cat([deter, sample_one_hot(self.predict(deter), self.rssm.noise(deter)).flatten(1)], -1)

    def continuing(self, latent: Tensor) -> Tensor:
        """The logit of the episode going on from these states."""
        return self.proceed(latent).float().squeeze(-1)

    def allowed(self, latent: Tensor) -> Tensor | None:
        return None if self.mask is None else self.mask(latent) > 0
