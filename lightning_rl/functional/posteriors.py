"""Diagonal Gaussian beliefs about a task."""

from torch import Tensor


def product_of_gaussians(mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and variance of the normalised product of factors shaped [..., factors, size].

    Precisions add, and means are weighted by them (Rakelly et al., arXiv 1903.08254, eq. 2).
    """
    precision = variance.reciprocal()
    total = precision.sum(-2)
    return (precision * mean).sum(-2) / total, total.reciprocal()


def kl_from_standard(mean: Tensor, variance: Tensor) -> Tensor:
    """KL(N(mean, variance) ‖ N(0, I)), summed over the last axis."""
    return 0.5 * (variance + mean.square() - 1 - variance.log()).sum(-1)
