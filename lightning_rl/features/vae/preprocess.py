"""The stage that gives a policy a VAE's latents in place of its images."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_rl.errors import ConfigError, suggest
from lightning_rl.features.vae.networks import Shape, VAEEncoder
from lightning_rl.functional.tensors import Observation
from lightning_rl.networks.preprocess import Preprocess
from lightning_rl.spaces import Spaces
from lightning_rl.spaces.layout import DESIRED


def latent_key(name: str) -> str:
    """Under which an observation holds a leaf that is already encoded. No leaf's own name has a slash."""
    return f"{name}/latent"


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

    def latents(self, obs: Observation) -> dict[str, Tensor]:
        return {name: self.embed(name, obs[name]) for name in self.keys}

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
