"""The maths of variational autoencoders. A diagonal Gaussian's last axis is the latent's."""

from typing import NamedTuple

import torch
from torch import Tensor


class Gaussian(NamedTuple):
    mean: Tensor
    log_var: Tensor

    def sample(self) -> Tensor:
        return self.mean + (0.5 * self.log_var).exp() * torch.randn(self.mean.shape, device=self.mean.device)


def gaussian_kl(q: Gaussian, p: Gaussian | None = None) -> Tensor:
    """KL(q ‖ p) = ½ Σ (σq²/σp² + (μq − μp)²/σp² − 1 − log σq²/σp²). By default p is N(0, I)."""
    if p is not None:
        q = Gaussian((q.mean - p.mean) * (-0.5 * p.log_var).exp(), q.log_var - p.log_var)
    return 0.5 * (q.log_var.exp() + q.mean.square() - 1 - q.log_var).sum(-1)


def moment_match(q: Gaussian) -> Gaussian:
    """For [set, member, latent], the Gaussian with the mean and variance of each set's even mixture."""
    mean = q.mean.mean(1, keepdim=True)
    return Gaussian(mean, (q.log_var.exp() + (q.mean - mean).square()).mean(1, keepdim=True).log())


def set_spreads(z: Tensor) -> tuple[Tensor, Tensor]:
    """For [set, member, latent], the variance within a set and that between sets, by latent.

    These are the unbiased estimates of a one-way analysis of variance: the means of small sets scatter even
    where the sets do not differ.
    """
    within = z.var(1).mean(0)
    return within, z.mean(1).var(0) - within / z.shape[1]
