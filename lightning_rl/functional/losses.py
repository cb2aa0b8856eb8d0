"""Objectives and their targets. Losses are per sample, so the caller chooses the weights."""

import torch
from torch import Tensor


def weighted_mean(values: Tensor, weight: Tensor) -> Tensor:
    """Return the mean of the values whose weight is 1, or 0 if there are none.

    Args:
        values: The tensor to average.
        weight: A 0 or a 1 for each value. Pass `Rollout.valid` to skip the steps that were spent on resets.
    """
    return (values * weight).sum() / weight.sum().clamp(min=1)


def standardize(values: Tensor, weight: Tensor) -> Tensor:
    """Zero mean and unit variance over the rows of weight 1. A lone sample has no spread and is kept."""
    centred = values - weighted_mean(values, weight)
    scaled = centred / (weighted_mean(centred.square(), weight).sqrt() + 1e-8)
    return torch.where(weight.sum() > 1, scaled, values)


def clipped_surrogate(ratio: Tensor, advantage: Tensor, clip: Tensor) -> Tensor:
    """−min(ρA, clip(ρ, 1 − ε, 1 + ε) A) (Schulman et al., arXiv 1707.06347, eq. 7)."""
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)


def clipped_value_loss(value: Tensor, old_value: Tensor, target: Tensor, clip: float) -> Tensor:
    """The larger squared error: of V, or of V held within `clip` of the value that the rollout had."""
    held = old_value + (value - old_value).clamp(-clip, clip)
    return torch.maximum((value - target).square(), (held - target).square())


def adapt_kl_penalty(beta: float, kl: float, target: float) -> float:
    """Double β when the KL is above 1.5 × its target, halve it below target / 1.5 (same paper, section 4)."""
    if kl > 1.5 * target:
        return min(2 * beta, 1e4)
    return max(beta / 2, 1e-4) if kl < target / 1.5 else beta


def td_target(reward: Tensor, discount: Tensor, next_value: Tensor) -> Tensor:
    """Return the TD target, reward + discount · V(s′).

    Args:
        reward: The rewards, as in `Transitions.reward`.
        discount: The discounts, which must be 0 after a termination, as in `Transitions.discount`.
        next_value: The values V(s′) of the next observations.
    """
    return reward + discount * next_value


def double_q_value(selector: Tensor, evaluator: Tensor) -> Tensor:
    """Q_evaluator(s, argmaxₐ Q_selector(s, a)) (van Hasselt et al., arXiv 1509.06461)."""
    return evaluator.gather(-1, selector.argmax(-1, keepdim=True)).squeeze(-1)


def dueling_q(value: Tensor, advantage: Tensor) -> Tensor:
    """Q = V + A − mean A (Wang et al., arXiv 1511.06581, eq. 9)."""
    return value + advantage - advantage.mean(-1, keepdim=True)


def explained_variance(prediction: Tensor, target: Tensor) -> Tensor:
    return 1 - (target - prediction).var(correction=0) / (target.var(correction=0) + 1e-8)


def expectile_loss(error: Tensor, expectile: float) -> Tensor:
    """|τ − 1(u < 0)| u², least at the τ-expectile (Kostrikov et al., arXiv 2110.06169, section 4.1)."""
    return torch.where(error < 0, 1 - expectile, expectile) * error.square()


def quantile_huber_loss(quantiles: Tensor, samples: Tensor) -> Tensor:
    """The mean of |τ − 1(u < 0)| huber(u) over all pairs, where u is a sample less the τ-quantile.

    Both lie along the last axis (Dabney et al., arXiv 1710.10044, eq. 10).
    """
    count = quantiles.shape[-1]
    levels = (torch.arange(count, device=quantiles.device).unsqueeze(-1) + 0.5) / count
    error = samples.unsqueeze(-2) - quantiles.unsqueeze(-1)
    capped = error.detach().clamp(-1, 1)
    return (torch.where(error < 0, 1 - levels, levels) * capped * (error - 0.5 * capped)).mean((-2, -1))


def project_onto_atoms(values: Tensor, chances: Tensor, limit: float) -> Tensor:
    """Share each value's chance between its two neighbours among as many atoms, evenly spread over ±limit.

    A value beyond them counts as the nearest (Bellemare et al., arXiv 1707.06887, eq. 7).
    """
    gaps = values.shape[-1] - 1
    place = (values.clamp(-limit, limit) + limit) * (gaps / (2 * limit))
    # A NaN must reach the loss, and not the index.
    below = place.nan_to_num().floor().clamp(max=gaps - 1)
    upper, index = chances * (place - below), below.long()
    return torch.zeros_like(chances).scatter_add(-1, index, chances - upper).scatter_add(-1, index + 1, upper)
