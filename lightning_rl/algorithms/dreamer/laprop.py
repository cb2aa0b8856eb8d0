"""DreamerV3's optimiser."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from lightning_rl.backend.kernels import norms
from lightning_rl.core.optimizer import TraceableOptimizer
from lightning_rl.errors import ConfigError

MIN_WEIGHT_NORM = 1e-3


class LaProp(TraceableOptimizer):
    """Adam with its two steps swapped: scale by the RMS, then add momentum (Ziyin et al., arXiv 2002.04839).

    First each tensor's gradient is clipped to `clip` times that tensor's norm. The rate rises from 0 over
    `warmup` steps. TorchRL's `DreamerV3Optimizer` is the same, but counts steps in Python, which a compiled
    update would freeze.
    """

    def __init__(self, params: Iterable[Tensor], lr: float, clip: float = 0.3, warmup: int = 0) -> None:
        super().__init__(params, lr, (0.9, 0.999), 1e-20)
        self.clip, self.warmup = clip, warmup
        self._ids = list(map(id, self.params))
        # One vector for all weights: a world model has a hundred tensors, and each would be compiled apart.
        self.sizes = [param.numel() for param in self.params]
        self.first, self.second = ([self.params[0].new_zeros(sum(self.sizes))] for _ in range(2))
        self.count = self.params[0].new_zeros((), dtype=torch.float32)

    def move(self, place: int, params: list[Tensor], grads: list[Tensor], divisor: Tensor | None) -> None:
        if list(map(id, params)) != self._ids:
            raise ConfigError("DreamerV3's weights cannot be frozen or unfrozen once training has begun.")
        lr, beta1, rest1, beta2, rest2, eps = self.settings(place)
        rate = lr * (self.count / self.warmup).clamp(max=1) if self.warmup else lr
        self.count.add_(1)
        # Stacked, which makes the compiler compute them once instead of once per weight.
        rate, correction = torch.stack([rate / (1 - beta1**self.count), (1 - beta2**self.count).rsqrt()])
        limits = self.clip * torch.stack(norms(params)).clamp(min=MIN_WEIGHT_NORM)
        excess = (torch.stack(norms(grads)) / limits).clamp(
            min=torch.ones_like(rate) if divisor is None else divisor
        )
        grad = torch.cat([grad.flatten() / by for grad, by in zip(grads, excess, strict=True)])
        second = self.second[0].lerp_(grad * grad, rest2)
        first = self.first[0].lerp_(grad / (second.sqrt() * correction + eps), rest1)
        for param, change in zip(params, (rate * first).split(self.sizes), strict=True):
            param.sub_(change.view_as(param))

    def state_dict(self) -> dict[str, Any]:
        return {"count": self.count, "first": self.first, "second": self.second} | super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # Format 1 has no settings. A state that holds its own place tells which parameter had that place.
        places = {place: {"place": place} for place in range(len(self.param_groups[0]["params"]))}
        super().load_state_dict(
            {"param_groups": super().state_dict()["param_groups"]} | state_dict | {"state": places}
        )
        saved_order = sorted(self.params, key=lambda param: self.state[param]["place"])
        self.state.clear()
        self.count.copy_(state_dict["count"])
        for (mine,), (theirs,) in ((self.first, state_dict["first"]), (self.second, state_dict["second"])):
            parts = dict(
                zip(saved_order, theirs.split([param.numel() for param in saved_order]), strict=True)
            )
            mine.copy_(torch.cat([parts[param] for param in self.params]))
