"""DreamerV3's encoder and decoder, for any mix of vectors and images."""

import math

import torch
from torch import Tensor, nn
from torchrl.modules import DreamerV3ImageDecoder, DreamerV3ImageEncoder, DreamerV3MLP

from lightning_rl.algorithms.dreamer.rssm import BLOCKS
from lightning_rl.functional.two_hot import symlog

Shapes = dict[str, tuple[int, ...]]
#: Each stage's channels, in units of the size's depth.
WIDTHS = (2, 3, 4, 4)
SMALLEST_SIDE = 4
# Beyond this many weights, the decoder's first layer is block-diagonal.
MAX_DENSE = 2**20


def _stages(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The widths of as many halvings as leave about 4 × 4: the paper's four for 64 × 64."""
    count = max(int(math.log2(min(shape[1:]) / SMALLEST_SIDE)), 1)
    return (WIDTHS + WIDTHS[-1:] * count)[:count]


def _names(shapes: Shapes, axes: int) -> list[str]:
    return [name for name, shape in shapes.items() if len(shape) == axes]


def targets(inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    """A batch of preprocessed inputs in the decoder's units: vectors in symlog, and images as they are."""
    return {name: symlog(x) if x.dim() == 2 else x for name, x in inputs.items()}


class Encoder(nn.Module):
    """One MLP over the symlog of all vectors, and a convolutional network per image."""

    def __init__(self, shapes: Shapes, hidden: int, layers: int, depth: int) -> None:
        super().__init__()
        self.vectors, self.images = _names(shapes, 1), _names(shapes, 3)
        if self.vectors:
            self.mlp = DreamerV3MLP(sum(shapes[name][0] for name in self.vectors), None, layers, hidden)
        self.networks = nn.ModuleList(
            DreamerV3ImageEncoder(shapes[name][0], depth, _stages(shapes[name])) for name in self.images
        )

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        parts = [network(inputs[name]) for name, network in zip(self.images, self.networks, strict=True)]
        if self.vectors:
            parts.append(self.mlp(*(symlog(inputs[name]) for name in self.vectors)))
        return torch.cat(parts, -1).float()


class Decoder(nn.Module):
    """From latent states to the `targets` of their observations."""

    def __init__(self, shapes: Shapes, latent: int, hidden: int, layers: int, depth: int) -> None:
        super().__init__()
        self.shapes, self.vectors, self.images = shapes, _names(shapes, 1), _names(shapes, 3)
        self.widths = [shapes[name][0] for name in self.vectors]
        if self.vectors:
            self.mlp = DreamerV3MLP(latent, sum(self.widths), layers, hidden)
        self.networks = nn.ModuleList(_image_decoder(shapes[name], latent, depth) for name in self.images)

    def forward(self, latent: Tensor) -> dict[str, Tensor]:
        outputs: dict[str, Tensor] = {}
        if self.vectors:
            outputs.update(zip(self.vectors, self.mlp(latent).float().split(self.widths, -1), strict=True))
        for name, network in zip(self.images, self.networks, strict=True):
            _, height, width = self.shapes[name]
            outputs[name] = network(latent)[..., :height, :width].float()
        return outputs


def _image_decoder(shape: tuple[int, ...], latent: int, depth: int) -> nn.Module:
    """Its image is rounded up to sides that the stages can halve, and cropped afterwards."""
    stages = _stages(shape)
    factor = 2 ** len(stages)
    height, width = (math.ceil(side / factor) for side in shape[1:])
    start = depth * stages[-1] * height * width
    blocks = math.gcd(BLOCKS, latent, start) if latent * start > MAX_DENSE else 1
    rounded = (shape[0], height * factor, width * factor)
    return DreamerV3ImageDecoder(latent, rounded, depth, stages, num_blocks=blocks)
