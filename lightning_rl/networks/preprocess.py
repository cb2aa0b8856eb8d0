"""From stored observations to the floats that an encoder reads. Nothing here is learned."""

import numpy as np
import torch
from torch import Tensor, nn

from lightning_rl.core.batches import Observation
from lightning_rl.core.ranks import ALONE, Ranks
from lightning_rl.networks.normalizers import Normalizer
from lightning_rl.spaces import Leaf, Spaces


class _Input(nn.Module):
    """Maps [batch, frames, *leaf.shape] to [batch, *shape]. The frames axis is optional for one frame."""

    shape: tuple[int, ...]


class _Image(_Input):
    def __init__(self, leaf: Leaf, frames: int) -> None:
        super().__init__()
        self.channels_last = leaf.channel_axis == 2
        self.scale = 1 / float(leaf.high.max())
        height, width = leaf.shape[:2] if self.channels_last else leaf.shape[-2:]
        self.shape = (frames * leaf.size // (height * width), height, width)

    def forward(self, x: Tensor) -> Tensor:
        x = x.movedim(-1, -3) if self.channels_last else x
        return x.reshape(-1, *self.shape).float() * self.scale


class _Box(_Input):
    def __init__(self, leaf: Leaf, frames: int, normalize: bool) -> None:
        super().__init__()
        self.normalizer = Normalizer(leaf.shape) if normalize else None
        bytes_range = leaf.dtype == np.uint8 and bool((leaf.high == 255).all())
        self.scale = 1 / 255 if bytes_range else None
        self.shape = (frames * leaf.size,)

    def forward(self, x: Tensor) -> Tensor:
        x = x.float()
        if self.normalizer is not None:
            x = self.normalizer(x)
        elif self.scale:
            x = x * self.scale
        return x.reshape(-1, *self.shape)


class _OneHot(_Input):
    element: Tensor
    value: Tensor

    def __init__(self, leaf: Leaf, frames: int) -> None:
        super().__init__()
        self.size = leaf.size
        # Output j is 1 where input `element[j]` equals `value[j]`, for any counts and starts.
        values = [
            start + np.arange(n) for start, n in zip(leaf.low.ravel().tolist(), leaf.counts, strict=True)
        ]
        element = np.repeat(np.arange(leaf.size), leaf.counts)
        self.register_buffer("element", torch.from_numpy(element), persistent=False)
        self.register_buffer("value", torch.from_numpy(np.concatenate(values)), persistent=False)
        self.shape = (frames * len(element),)

    def forward(self, x: Tensor) -> Tensor:
        hot = x.reshape(-1, self.size).long().index_select(1, self.element) == self.value
        return hot.float().reshape(-1, *self.shape)


class Preprocess(nn.Module):
    """Images become [channels, height, width] in [0, 1]; all else becomes vectors, one-hot where discrete."""

    def __init__(self, spaces: Spaces, frames: int, normalize: bool) -> None:
        super().__init__()
        self.names = [leaf.name for leaf in spaces.inputs]
        self.normalize = normalize
        inputs: list[_Input] = []
        for leaf in spaces.inputs:
            if leaf.kind == "image":
                inputs.append(_Image(leaf, frames))
            elif leaf.kind == "box" or leaf.binary:
                inputs.append(_Box(leaf, frames, normalize and not leaf.binary))
            else:
                inputs.append(_OneHot(leaf, frames))
        self.inputs = nn.ModuleList(inputs)
        self.shapes = {name: part.shape for name, part in zip(self.names, inputs, strict=True)}

    def forward(self, obs: Observation) -> dict[str, Tensor]:
        return {name: part(obs[name]) for name, part in zip(self.names, self.inputs, strict=True)}

    def observe(self, obs: Observation, ranks: Ranks = ALONE) -> None:
        """Update the running statistics from unstacked observations."""
        if self.normalize:
            for name, part in zip(self.names, self.inputs, strict=True):
                if isinstance(part, _Box) and part.normalizer is not None:
                    part.normalizer.observe(obs[name], ranks)
