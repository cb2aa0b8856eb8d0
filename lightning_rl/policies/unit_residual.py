"""The policy of FlashSAC."""

from typing import Any

import torch
from torch import Tensor

from lightning_rl.functional.tensors import State
from lightning_rl.networks.batch_normed import UnitResidualNetwork
from lightning_rl.policies.noisy import squashing_refusal
from lightning_rl.policies.squashed_gaussian import SquashedGaussianPolicy
from lightning_rl.spaces import Spaces

LOG_STD_RANGE = (-10.0, 2.0)


class UnitResidualPolicy(SquashedGaussianPolicy):
    """Holds each draw of noise for k steps, with P(k) ∝ k⁻² up to `noise_hold`."""

    refusal = staticmethod(squashing_refusal)
    head: Any
    #: P(k ≤ 1), P(k ≤ 2), and so on, short of certainty.
    holds: Tensor

    def __init__(self, spaces: Spaces, width: int, blocks: int, noise_hold: int, **options: Any) -> None:
        super().__init__(spaces, (), "relu", **options)
        del self.options["hidden"], self.options["activation"]
        self.options |= {"width": width, "blocks": blocks, "noise_hold": noise_hold}
        self.head = UnitResidualNetwork(self.features, width, blocks, 2 * self.size)
        sums = torch.arange(1.0, noise_hold + 1).pow(-2).cumsum(0)
        self.register_buffer("holds", sums[:-1] / sums[-1], persistent=False)

    def read(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        (mean, spread), (low, high) = outputs.chunk(2, -1), LOG_STD_RANGE
        return mean, low + (high - low) * (1 + spread.tanh()) / 2

    def initial_state(self, batch: int) -> State:
        noise = torch.zeros(batch, self.size, device=self.device)
        return super().initial_state(batch) | {"noise": noise, "held_for": noise.new_zeros(batch, 1)}

    def noise(self, state: State, first: Tensor) -> tuple[Tensor, State]:
        renewed = first.unsqueeze(-1) | (state["held_for"] == 0)
        noise = torch.where(renewed, torch.randn_like(state["noise"]), state["noise"])
        further = (torch.rand_like(state["held_for"]) > self.holds).float().sum(-1, keepdim=True)
        return noise, state | {
            "noise": noise,
            "held_for": torch.where(renewed, further, state["held_for"] - 1),
        }
