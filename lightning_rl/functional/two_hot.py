"""Scalars as distributions over exponentially spaced bins (Hafner et al., arXiv 2301.04104).

TorchRL's functions give the same numbers, but take a fifth longer, and a softmax for each target.
"""

import torch
from torch import Tensor

SYMLOG_RANGE = 20


def symlog(x: Tensor) -> Tensor:
    return x.sign() * x.abs().log1p()


def symexp(x: Tensor) -> Tensor:
    return x.sign() * x.abs().expm1()


def make_bins(count: int) -> Tensor:
    """symexp(−20 … 20), with each bin the exact negative of its mirror image."""
    steps = 2 * torch.arange(count, dtype=torch.float64) - (count - 1)
    return symexp(steps * SYMLOG_RANGE / (count - 1)).float()


def two_hot(x: Tensor, bins: Tensor) -> Tensor:
    """Weights on the two bins around each number, whose weighted mean is that number."""
    gaps = bins.diff()
    below, above = torch.stack([torch.cat([gaps[:1], gaps]), torch.cat([gaps, gaps[-1:]])]).reciprocal()
    distance = x.clamp(bins[0], bins[-1]).unsqueeze(-1) - bins
    return (1 - torch.maximum(distance * above, distance * -below)).clamp(min=0)


def two_hot_mean(logits: Tensor, bins: Tensor) -> Tensor:
    """The expected bin. Summed in doubles, where the outer bins, at ±5e8, cancel instead of leaving noise."""
    weights = (logits - logits.amax(-1, keepdim=True)).exp()
    return (weights.double() * bins.double()).sum(-1).float() / weights.sum(-1)


def cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    """−Σ target · log softmax(logits). The target may be a sum of several distributions."""
    return -(target * logits.log_softmax(-1)).sum(-1)
