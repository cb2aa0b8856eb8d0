"""A variational autoencoder's two halves, and the stage that gives a policy its latents."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_rl.core.batches import Observation
from lightning_rl.envs.goals import DESIRED
from lightning_rl.errors import ConfigError, at_least, suggest
from lightning_rl.functional.variational import Gaussian, gaussian_kl
from lightning_rl.networks.mlp import MLP
from lightning_rl.networks.preprocess import Preprocess
from lightning_rl.runs.folder import RunFolder
from lightning_rl.runs.pictures import COLUMNS, save_gallery
from lightning_rl.spaces import Spaces

Shape = tuple[int, ...]
#: The default convolutions halve an image until its shorter side is about this.
SMALLEST_SIDE = 4
MAX_WIDTH = 64
LOG_VAR_RANGE = (-20.0, 5.0)


def vae_options(
    section: str,
    latents: int,
    channels: Sequence[int] | None,
    hidden: Sequence[int],
    keys: Sequence[str] | None,
) -> dict[str, Any]:
    """A policy's `vae` option, from a user's, which are checked."""
    at_least(1, section, latents=latents, hidden=min(hidden, default=1), channels=min(channels or [1]))
    return {
        "latents": latents,
        "channels": None if channels is None else list(channels),
        "hidden": list(hidden),
        "keys": [keys] if isinstance(keys, str) else list(keys or ()) or None,
    }


def latent_key(name: str) -> str:
    """Under which an observation holds a leaf that is already encoded. No leaf's own name has a slash."""
    return f"{name}/latent"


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


@torch.no_grad()
def draw_gallery(encoder: VAEEncoder, decoder: VAEDecoder, x: Tensor, run_dir: str, step: int) -> None:
    """Save some examples, their reconstructions, and samples from fixed draws, as an artifact."""
    x = x[:: max(len(x) // COLUMNS, 1)][:COLUMNS]
    prior = torch.randn(len(x), encoder.latents, generator=torch.Generator().manual_seed(0))
    rows = torch.stack([x, decoder.mean(encoder(x).mean), decoder.mean(prior.to(x.device))])
    save_gallery(rows.cpu().numpy(), RunFolder(run_dir).artifacts / "vae" / f"step_{step:09d}.png")


class LatentPreprocess(Preprocess):
    """Replaces each frame of the leaves in `keys` by its posterior's mean, in units of `center` and `scale`.

    It is here and not in the policy's encoder, so that no critic trains it and no target network copies it.
    """

    center: Tensor
    scale: Tensor

    def __init__(
        self,
        spaces: Spaces,
        frames: int,
        normalize: bool,
        keys: Sequence[str] | None,
        latents: int,
        **layers: Any,
    ) -> None:
        super().__init__(spaces, frames, normalize)
        single = Preprocess(spaces, 1, normalize)
        self.keys, self.frames = choose_keys(single.shapes, keys), frames
        for name in self.keys:
            place = self.names.index(name)
            self.inputs[place], self.usual_shapes[name] = single.inputs[place], (frames * latents,)
        self.encoder = VAEEncoder(single.shapes[self.keys[0]], latents, **layers)
        self.register_buffer("center", torch.zeros(latents))
        self.register_buffer("scale", torch.ones(()))

    def examples(self, name: str, stored: Tensor) -> Tensor:
        """A leaf's frames, whatever their leading axes, as one batch for the VAE."""
        return self.inputs[self.names.index(name)](stored)

    def seen(self, obs: Observation) -> Tensor:
        """The examples to learn from in unstacked observations. Goals are left out: nobody has been there."""
        names = [name for name in self.keys if name != DESIRED] or self.keys
        return torch.cat([self.examples(name, obs[name]) for name in names])

    def embed(self, name: str, stored: Tensor) -> Tensor:
        """The latents of a leaf's frames, as [frames in all, latents]."""
        return (self.encoder(self.examples(name, stored)).mean.detach() - self.center) / self.scale

    def _unflattened(self) -> dict[str, Shape]:
        return {name: shape for name, shape in super()._unflattened().items() if name not in self.keys}

    def read(self, obs: Observation) -> dict[str, Tensor]:
        inputs = {}
        for name, part in zip(self.names, self.inputs, strict=True):
            if name in self.keys:
                z = obs[latent_key(name)] if latent_key(name) in obs else self.embed(name, obs[name])
                inputs[name] = z.reshape(-1, *self.usual_shapes[name])
            else:
                inputs[name] = part(obs[name])
        return inputs


def choose_keys(shapes: dict[str, Shape], keys: Sequence[str] | None) -> list[str]:
    """The leaves that a VAE reads: by default the images, or else the only leaf."""
    known = ", ".join(shapes)
    images = [name for name, shape in shapes.items() if len(shape) == 3]
    chosen = list(dict.fromkeys(keys or images or (shapes if len(shapes) == 1 else ())))
    if not chosen:
        raise ConfigError(f"The observation has no image. Choose the VAE's `keys` among: {known}.")
    for name in chosen:
        if name not in shapes:
            raise ConfigError(
                f"The VAE's `keys` name {name}, but the observation has: {known}.{suggest(name, shapes)}"
            )
    if len({shapes[name] for name in chosen}) > 1:
        found = ", ".join(f"{name} {shapes[name]}" for name in chosen)
        raise ConfigError(f"One VAE reads one shape. Choose its `keys` among: {found}.")
    return chosen
