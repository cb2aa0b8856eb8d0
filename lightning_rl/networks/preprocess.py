"""From stored observations to the floats that an encoder reads. Nothing here is learned."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from lightning_rl.backend.ranks import ALONE, Ranks
from lightning_rl.functional.tensors import Observation
from lightning_rl.networks.normalizers import Normalizer
from lightning_rl.spaces import Leaf, Spaces, label
from lightning_rl.spaces.images import pixel_range

#: With more channels than this, an array may be no picture to its author.
RGBA = 4


class _Input(nn.Module):
    """Maps [batch, frames, *leaf.shape] to [batch, *shape]. The frames axis is optional for one frame."""

    shape: tuple[int, ...]
    #: The same numbers on the leaf's own axes, after any axis of frames.
    unflattened: tuple[int, ...]


def _stacked(frames: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    return shape if frames == 1 else (frames, *shape)


class _Image(_Input):
    def __init__(self, leaf: Leaf, frames: int) -> None:
        super().__init__()
        self.channels_last = leaf.channels == "last" and len(leaf.shape) == 3
        self.scale = 1 / float(leaf.high.max()) if pixel_range(leaf.low, leaf.high) else 1.0
        height, width = leaf.shape[:2] if self.channels_last else leaf.shape[-2:]
        self.shape = self.unflattened = (frames * leaf.size // (height * width), height, width)

    def forward(self, x: Tensor) -> Tensor:
        x = x.movedim(-1, -3) if self.channels_last else x
        return x.reshape(-1, *self.shape).float() * self.scale


class _Box(_Input):
    def __init__(self, leaf: Leaf, frames: int, normalize: bool) -> None:
        super().__init__()
        self.normalizer = Normalizer(leaf.shape) if normalize else None
        bytes_range = leaf.dtype == np.uint8 and bool((leaf.high == 255).all())
        self.scale = 1 / 255 if bytes_range else None
        self.shape, self.unflattened = (frames * leaf.size,), _stacked(frames, leaf.shape or (1,))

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
        even = len(set(leaf.counts)) == 1
        self.unflattened = _stacked(frames, (*leaf.shape, leaf.counts[0]) if even else (len(element),))

    def forward(self, x: Tensor) -> Tensor:
        hot = x.reshape(-1, self.size).long().index_select(1, self.element) == self.value
        return hot.float().reshape(-1, *self.shape)


class Preprocess(nn.Module):
    """Images become [channels, height, width] in [0, 1]; all else becomes vectors, one-hot where discrete."""

    def __init__(self, spaces: Spaces, frames: int, normalize: bool) -> None:
        super().__init__()
        self.names = [leaf.name for leaf in spaces.inputs]
        self.normalize, self._leaves = normalize, spaces.inputs
        inputs: list[_Input] = []
        for leaf in spaces.inputs:
            if leaf.channels != "none":
                inputs.append(_Image(leaf, frames))
            elif leaf.kind == "box" or leaf.binary:
                inputs.append(_Box(leaf, frames, normalize and not leaf.binary))
            else:
                inputs.append(_OneHot(leaf, frames))
        self.inputs = nn.ModuleList(inputs)
        #: As images and vectors, and as the encoder gets them.
        self.usual_shapes = {name: part.shape for name, part in zip(self.names, inputs, strict=True)}
        self.shapes, self._own_encoder = self.usual_shapes, False

    def serve_own_encoder(self, keep_shapes: bool) -> None:
        """Give tensors in row order, which `view` needs; and with `keep_shapes`, flatten nothing."""
        self._own_encoder = True
        if keep_shapes:
            self.shapes = self.usual_shapes | self._unflattened()

    def remarks(self) -> Iterator[str]:
        """What the author of an encoder may not expect of the shapes that it gets."""
        for leaf in self._leaves:
            given = self.shapes[leaf.name]
            if (
                sum(side > 1 for side in leaf.shape) > 1
                and len(given) == 1
                and given != self._unflattened().get(leaf.name, given)
            ):
                yield (
                    f"The encoder gets {label(leaf.path)}, whose shape is {leaf.shape}, flattened to "
                    f"{given}. For its own shape, pass --model.keep_shapes true."
                )
            elif len(leaf.shape) > 1 and len(set(leaf.counts if leaf.kind == "discrete" else ())) > 1:
                yield f"The encoder gets {label(leaf.path)} flattened, since its counts differ."
            elif len(given) == len(leaf.shape) == 3 and leaf.channels == "last" and leaf.shape[2] > RGBA:
                yield (
                    f"The encoder gets {label(leaf.path)}, whose shape is {leaf.shape}, as a picture with "
                    f"its channels moved first: {given}. --model.images overrides that."
                )

    def _unflattened(self) -> dict[str, tuple[int, ...]]:
        return {name: part.unflattened for name, part in zip(self.names, self.inputs, strict=True)}  # type: ignore[misc]

    def forward(self, obs: Observation) -> dict[str, Tensor]:
        inputs = self.read(obs)
        if self._own_encoder:
            return {name: x.reshape(-1, *self.shapes[name]).contiguous() for name, x in inputs.items()}
        return inputs

    def read(self, obs: Observation) -> dict[str, Tensor]:
        """In `usual_shapes`."""
        return {name: part(obs[name]) for name, part in zip(self.names, self.inputs, strict=True)}

    def latents(self, obs: Observation) -> dict[str, Tensor]:
        """Of the leaves that a learned stage encodes, if this is one."""
        return {}

    def observe(self, obs: Observation, ranks: Ranks = ALONE) -> None:
        """Update the running statistics from unstacked observations."""
        if self.normalize:
            for name, part in zip(self.names, self.inputs, strict=True):
                if isinstance(part, _Box) and part.normalizer is not None:
                    part.normalizer.observe(obs[name], ranks)
