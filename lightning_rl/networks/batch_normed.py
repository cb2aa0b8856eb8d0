"""The networks of CrossQ and FlashSAC, which normalise by batch statistics.

Their caller says which passes are `learning`: train mode is too coarse, since one update has both kinds.
With a `count`, so many networks are stacked, and inputs are [count, batch, features].
"""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_rl.networks.mlp import ACTIVATIONS, in_float32

MOMENTUM = 0.01
#: How far renormalisation may correct a batch's spread, as a ratio, and its mean, in standard deviations.
MAX_RATIO, MAX_SHIFT = 3.0, 5.0
EXPANSION = 4


def _row(count: int | None, width: int) -> tuple[int, ...]:
    return (width,) if count is None else (count, 1, width)


class BatchNorm(nn.Module):
    """After `renormalize_after` batches, learning passes give what the running statistics would, but keep
    the batch's gradient (Ioffe, arXiv 1702.03275).
    """

    mean: Tensor
    variance: Tensor
    batches: Tensor

    def __init__(
        self, width: int, count: int | None = None, eps: float = 1e-5, renormalize_after: int | None = None
    ) -> None:
        super().__init__()
        shape, self.eps, self.renormalize_after = _row(count, width), eps, renormalize_after
        self.weight, self.bias = nn.Parameter(torch.ones(shape)), nn.Parameter(torch.zeros(shape))
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("variance", torch.ones(shape))
        if renormalize_after is not None:
            self.register_buffer("batches", torch.zeros((), dtype=torch.int64))

    def forward(self, x: Tensor, learning: bool) -> Tensor:
        if not learning:
            return (x - self.mean) * (self.weight * (self.variance + self.eps).rsqrt()) + self.bias
        mean = x.float().mean(-2).view_as(self.mean)
        centred = x - mean
        variance = centred.square().mean(-2).view_as(mean)
        scale = self.weight * (variance + self.eps).rsqrt()
        shift: Tensor = self.bias
        if self.renormalize_after is not None:
            ratio, offset = self._corrections(mean, variance, self.batches >= self.renormalize_after)
            scale, shift = scale * ratio, shift + self.weight * offset
            self.batches.add_(1)
        self.mean.lerp_(mean.detach(), MOMENTUM)
        self.variance.lerp_(variance.detach(), MOMENTUM)
        return centred * scale + shift

    @torch.no_grad()
    def _corrections(self, mean: Tensor, variance: Tensor, begun: Tensor) -> tuple[Tensor, Tensor]:
        inverse = (self.variance + self.eps).rsqrt()
        ratio = ((variance + self.eps).sqrt() * inverse).clamp(1 / MAX_RATIO, MAX_RATIO)
        offset = ((mean - self.mean) * inverse).clamp(-MAX_SHIFT, MAX_SHIFT)
        return torch.where(begun, ratio, 1), offset * begun


class _Linear(nn.Module):
    """Its weights are [inputs, outputs], and start orthogonal."""

    def __init__(self, inputs: int, outputs: int, count: int | None, bias: bool = False) -> None:
        super().__init__()
        drawn = [nn.init.orthogonal_(torch.empty(inputs, outputs)) for _ in range(count or 1)]
        self.weight = nn.Parameter(drawn[0] if count is None else torch.stack(drawn))
        self.bias = nn.Parameter(torch.zeros(_row(count, outputs))) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return _affine(x, self.weight, self.bias)

    def as_output(self, x: Tensor) -> Tensor:
        return in_float32(_affine, x, self.weight, self.bias)


def _affine(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return x @ weight if bias is None else x @ weight + bias


class RenormalizedMLP(nn.Module):
    """CrossQ's network: an MLP with batch renormalisation before every layer."""

    def __init__(self, sizes: Sequence[int], activation: str, after: int, count: int | None = None) -> None:
        super().__init__()
        self.activation = ACTIVATIONS[activation]
        self.norms = nn.ModuleList(BatchNorm(width, count, 1e-3, after) for width in sizes[:-1])
        self.layers = nn.ModuleList(
            _Linear(*pair, count, bias=True) for pair in itertools.pairwise(sizes[:-1])
        )
        self.output = _Linear(sizes[-2], sizes[-1], count, bias=True)

    def forward(self, x: Tensor, learning: bool = False) -> Tensor:
        for norm, layer in zip(self.norms, self.layers, strict=False):
            x = self.activation(layer(norm(x, learning)))
        return self.output.as_output(self.norms[-1](x, learning))


class _Block(nn.Module):
    def __init__(self, width: int, count: int | None) -> None:
        super().__init__()
        wide = EXPANSION * width
        self.widen, self.wide_norm = _Linear(width, wide, count), BatchNorm(wide, count)
        self.narrow, self.narrow_norm = _Linear(wide, width, count), BatchNorm(width, count)

    def forward(self, x: Tensor, learning: bool) -> Tensor:
        wide = self.wide_norm(self.widen(x), learning).relu()
        return x + self.narrow_norm(self.narrow(wide), learning).relu()


class UnitResidualNetwork(nn.Module):
    """FlashSAC's network: residual blocks whose weights `rescale` keeps at a fixed norm."""

    def __init__(self, inputs: int, width: int, blocks: int, outputs: int, count: int | None = None) -> None:
        super().__init__()
        self.input_norm, self.embed = BatchNorm(inputs, count), _Linear(inputs, width, count)
        self.blocks = nn.ModuleList(_Block(width, count) for _ in range(blocks))
        self.gain = nn.Parameter(torch.ones(_row(count, width)))
        self.output = _Linear(width, outputs, count, bias=True)
        self.rescale()

    def forward(self, x: Tensor, learning: bool = False) -> Tensor:
        x = self.embed(self.input_norm(x, learning)).float()
        for block in self.blocks:
            x = block(x, learning)
        return self.output.as_output(x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * self.gain)

    @torch.no_grad()
    def rescale(self) -> None:
        """Each unit's incoming weights to norm 1, and a norm's scales and biases together to √width."""
        _to_mean_square_one(self.gain)
        for part in self.modules():
            if isinstance(part, BatchNorm):
                _to_mean_square_one(part.weight, part.bias)
            elif isinstance(part, _Linear) and part.weight.requires_grad:
                part.weight.copy_(F.normalize(part.weight, dim=-2))


def _to_mean_square_one(*params: Tensor) -> None:
    factor = (torch.stack(params).square().sum(0).mean(-1, keepdim=True) + 1e-12).rsqrt()
    for param in params:
        if param.requires_grad:
            param.mul_(factor)
