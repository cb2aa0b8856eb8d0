"""Running means and variances."""

import torch
from torch import Tensor

Moments = tuple[Tensor, Tensor, Tensor]


def merge_moments(a: Moments, b: Moments) -> Moments:
    """The (count, mean, variance) of two samples together; stable when the mean dwarfs the spread."""
    (count_a, mean_a, var_a), (count_b, mean_b, var_b) = a, b
    count = count_a + count_b
    share, shift = count_b / count, mean_b - mean_a
    variance = (1 - share) * var_a + share * var_b + share * (1 - share) * shift.square()
    return count, mean_a + share * shift, variance


def percentiles(values: Tensor, *shares: float) -> Tensor:
    """As `torch.quantile` over all elements, in a form that can be traced."""
    ordered, last = values.flatten().sort().values, values.numel() - 1
    places = [divmod(share * last, 1) for share in shares]
    return torch.stack([ordered[int(at)].lerp(ordered[min(int(at) + 1, last)], rest) for at, rest in places])
