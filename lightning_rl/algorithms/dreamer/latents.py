"""A world model's categorical latents, as [..., latents, classes] (Hafner et al., arXiv 2301.04104)."""

import torch
from torch import Tensor

UNIFORM_MIX = 0.01
FREE_NATS = 1.0


def mixed_softmax(logits: Tensor) -> Tensor:
    """Probabilities with 1% of the uniform distribution mixed in, which bounds every KL between them."""
    return (1 - UNIFORM_MIX) * logits.float().softmax(-1) + UNIFORM_MIX / logits.shape[-1]


def sample_one_hot(probs: Tensor, uniform: Tensor) -> Tensor:
    """One-hot samples, from a number in [0, 1) per latent. Gradients go straight through to `probs`."""
    classes = probs.shape[-1]
    index = (probs.detach().cumsum(-1) <= uniform.unsqueeze(-1)).sum(-1, keepdim=True).clamp(max=classes - 1)
    sample = (index == torch.arange(classes, device=probs.device)).to(probs.dtype)
    return sample + (probs - probs.detach()) if probs.requires_grad else sample


def kl_divergence(p: Tensor, q: Tensor) -> Tensor:
    """KL(p ‖ q), summed over the latents."""
    return (p * (p.log() - q.log())).sum((-2, -1))


def kl_losses(posterior: Tensor, prior: Tensor) -> tuple[Tensor, Tensor]:
    """The dynamics loss max(1, KL(sg(q) ‖ p)), and the representation loss max(1, KL(q ‖ sg(p)))."""
    dynamics = kl_divergence(posterior.detach(), prior)
    representation = kl_divergence(posterior, prior.detach())
    return dynamics.clamp(min=FREE_NATS), representation.clamp(min=FREE_NATS)
