"""Running means and variances."""

from torch import Tensor

Moments = tuple[Tensor, Tensor, Tensor]


def merge_moments(a: Moments, b: Moments) -> Moments:
    """The (count, mean, variance) of two samples together; stable when the mean dwarfs the spread."""
    (count_a, mean_a, var_a), (count_b, mean_b, var_b) = a, b
    count = count_a + count_b
    share, shift = count_b / count, mean_b - mean_a
    variance = (1 - share) * var_a + share * var_b + share * (1 - share) * shift.square()
    return count, mean_a + share * shift, variance
