"""Running statistics of observations and rewards. They change only when told to, never in `forward`."""

import torch
from torch import Tensor, nn

from lightning_rl.backend.ranks import ALONE, Ranks
from lightning_rl.functional.moments import merge_moments
from lightning_rl.functional.returns import discounted_sum

LIMIT = 10.0
MANY_ROWS = 16_384


def _moments(values: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the variance, as doubles."""
    if len(values) < MANY_ROWS or values.dtype != torch.float32:
        values = values.double()
        return values.mean(0), values.var(0, correction=0)
    # Around a rough mean, single precision is enough, and ten times quicker.
    rough = values[:: len(values) // 256].mean(0)
    blocks = (block - rough for block in values.split(MANY_ROWS // 4))
    sums = torch.stack([torch.stack([block.sum(0), block.square_().sum(0)]) for block in blocks])
    offset, square = sums.double().sum(0) / len(values)
    return rough + offset, (square - offset.square()).clamp(min=0)


class Normalizer(nn.Module):
    """(x − mean) / std, clipped to ±10. The moments are doubles, which a large offset needs."""

    count: Tensor
    mean: Tensor
    variance: Tensor
    shift: Tensor
    scale: Tensor

    def __init__(self, shape: tuple[int, ...] = ()) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("variance", torch.ones(shape, dtype=torch.float64))
        self.register_buffer("shift", torch.zeros(shape))
        self.register_buffer("scale", torch.ones(shape))

    def observe(self, values: Tensor, ranks: Ranks = ALONE) -> None:
        """Take in every rank's values, of which there must be as many on each."""
        values = values.to(self.mean.device).reshape(-1, *self.mean.shape)
        own, spread = _moments(values)
        mean = ranks.mean(own)
        variance = ranks.mean(spread + (own - mean).square())
        fresh = (self.count.new_tensor(len(values) * ranks.size), mean, variance)
        merged = merge_moments((self.count, self.mean, self.variance), fresh)
        for buffer, value in zip((self.count, self.mean, self.variance), merged, strict=True):
            buffer.copy_(value)
        self.shift.copy_(self.mean)
        self.scale.copy_((self.variance + 1e-8).rsqrt())

    def forward(self, x: Tensor) -> Tensor:
        return ((x - self.shift) * self.scale).clamp(-LIMIT, LIMIT)


class RewardScaler(nn.Module):
    """Divides rewards by the running standard deviation of the discounted return."""

    def __init__(self, gamma: float) -> None:
        super().__init__()
        self.gamma = gamma
        self.returns = Normalizer()
        self.running = torch.zeros(0)

    def observe(self, reward: Tensor, first: Tensor, ranks: Ranks = ALONE) -> Tensor:
        """Take in a rollout's rewards, as [time, environment], and return their discounted sums so far."""
        carried = self.gamma * ~first
        start = reward.clone()
        if self.running.shape == reward.shape[1:]:
            start[0] += carried[0] * self.running.to(reward)
        returns = discounted_sum(start.flip(0), carried.flip(0)).flip(0)
        self.running = returns[-1].clone()
        self.returns.observe(returns, ranks)
        return returns

    def forward(self, reward: Tensor) -> Tensor:
        return (reward * self.returns.scale).clamp(-LIMIT, LIMIT)

    # Not a buffer, whose size would tie a warm start to one number of environments.
    def get_extra_state(self) -> Tensor:
        return self.running

    def set_extra_state(self, state: Tensor) -> None:
        self.running = state
