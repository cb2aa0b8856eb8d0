"""Diagonal Gaussians, as a VAE's or a meta-learner's posteriors. The last axis is the latent's."""

from typing import NamedTuple

import torch
from torch import Tensor

TINY = 1e-12


class Gaussian(NamedTuple):
    mean: Tensor
    log_var: Tensor

    def sample(self) -> Tensor:
        return self.mean + (0.5 * self.log_var).exp() * torch.randn(self.mean.shape, device=self.mean.device)

    def in_sets(self, size: int) -> "Gaussian":
        """From [example, latent] to [set, member, latent]."""
        return Gaussian(self.mean.unflatten(0, (-1, size)), self.log_var.unflatten(0, (-1, size)))


def gaussian_kl(q: Gaussian, p: Gaussian | None = None) -> Tensor:
    """KL(q ‖ p) = ½ Σ (σq²/σp² + (μq − μp)²/σp² − 1 − log σq²/σp²). By default p is N(0, I)."""
    if p is not None:
        q = Gaussian((q.mean - p.mean) * (-0.5 * p.log_var).exp(), q.log_var - p.log_var)
    return kl_from_standard(q.mean, q.log_var.exp())


def moment_match(q: Gaussian) -> Gaussian:
    """For [set, member, latent], the Gaussian with the mean and variance of each set's even mixture."""
    mean = q.mean.mean(1, keepdim=True)
    return Gaussian(mean, (q.log_var.exp() + (q.mean - mean).square()).mean(1, keepdim=True).log())


def set_statistics(q: Gaussian) -> dict[str, Tensor]:
    """How tight sets of posteriors [set, member, latent] are. Shrinking the latents changes neither figure.

    With w and b a latent's variance of the means within and between sets, and σ² its posteriors' own:

    - `set_tightness` = ½ Σ log(1 + b / (w + σ²)), in nats: how much narrower a set's Gaussian is than that of
      all the data. An unused latent adds 0.
    - `set_spread` = Σ w / Σ b.

    w and b are those of a one-way analysis of variance, since the means of small sets scatter even where the
    sets do not differ.
    """
    within = q.mean.var(1).mean(0)
    between = (q.mean.mean(1).var(0) - within / q.mean.shape[1]).clamp(min=0)
    tightness = 0.5 * (between / (within + q.log_var.exp().mean((0, 1)))).log1p().sum()
    return {"set_tightness": tightness, "set_spread": within.sum() / between.sum().clamp(min=TINY)}


def kl_from_standard(mean: Tensor, variance: Tensor) -> Tensor:
    """KL(N(mean, variance) ‖ N(0, I)), summed over the last axis."""
    return 0.5 * (variance + mean.square() - 1 - variance.log()).sum(-1)


def product_of_gaussians(mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and variance of the normalised product of factors shaped [..., factors, size].

    Precisions add, and means are weighted by them (Rakelly et al., arXiv 1903.08254, eq. 2).
    """
    precision = variance.reciprocal()
    total = precision.sum(-2)
    return (precision * mean).sum(-2) / total, total.reciprocal()
