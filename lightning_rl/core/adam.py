"""Adam for networks so small that the optimiser's bookkeeping costs more than its arithmetic."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode


class Adam:
    """`torch.optim.Adam`'s update, taking gradients as an argument and traceable into one compiled graph.

    Eagerly it calls torch's fused kernel directly, which skips about 0.1 ms of checks and regrouping per
    step. It has what Lightning asks of an optimiser, so its state is checkpointed as usual.
    """

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
    ) -> None:
        self.params = [param for param in params if param.requires_grad]
        self.betas, self.eps = betas, eps
        self.defaults: dict[str, Any] = {"lr": lr, "betas": betas, "eps": eps}
        self.param_groups: list[dict[str, Any]] = [{"params": self.params, **self.defaults}]
        self.state: dict[Any, Any] = {}
        self.first = [torch.zeros_like(param) for param in self.params]
        self.second = [torch.zeros_like(param) for param in self.params]
        # Tensors, so that a schedule does not force a new compilation.
        self.lr = torch.tensor(float(lr), device=self.params[0].device)
        self.count = torch.zeros_like(self.lr)

    def set_lr(self, lr: float) -> None:
        if lr != self.param_groups[0]["lr"]:
            self.param_groups[0]["lr"] = lr
            self.lr.fill_(lr)

    @torch.no_grad()
    def apply(self, grads: Sequence[Tensor], divisor: Tensor | None = None) -> None:
        """One step on `grads / divisor`."""
        beta1, beta2 = self.betas
        self.count.add_(1)
        if get_proxy_mode() is not None:
            # Being traced. The compiler cannot fuse into the kernel below, so it gets the formula.
            scale = torch.ones_like(self.lr) if divisor is None else 1 / divisor
            scalars = [self.lr / (1 - beta1**self.count), (1 - beta2**self.count).rsqrt(), scale]
            # Stacked, which makes it compute them once instead of once per weight.
            rate, correction, scale = torch.stack(scalars)
            for param, grad, first, second in zip(self.params, grads, self.first, self.second, strict=True):
                grad = grad * scale
                first.copy_(beta1 * first + (1 - beta1) * grad)
                second.copy_(beta2 * second + (1 - beta2) * grad * grad)
                param.sub_(rate * first / (second.sqrt() * correction + self.eps))
            return
        torch._fused_adam_(
            self.params,
            [grad.contiguous() for grad in grads],  # The kernel reads memory in order, ignoring strides.
            self.first,
            self.second,
            [],
            [self.count] * len(self.params),
            lr=self.lr,
            beta1=beta1,
            beta2=beta2,
            weight_decay=0.0,
            eps=self.eps,
            amsgrad=False,
            maximize=False,
            grad_scale=divisor,
        )

    def step(self, closure: Callable[[], Any] | None = None) -> None:
        """One step on the parameters' `.grad`."""
        if closure is not None:
            closure()
        self.apply([torch.zeros_like(param) if param.grad is None else param.grad for param in self.params])

    def state_dict(self) -> dict[str, Any]:
        return {"count": self.count, "first": self.first, "second": self.second}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.count.copy_(state_dict["count"])
        saved = [*state_dict["first"], *state_dict["second"]]
        for mine, theirs in zip([*self.first, *self.second], saved, strict=True):
            mine.copy_(theirs)
