"""Adam for networks so small that the optimiser's bookkeeping costs more than its arithmetic."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_rl.backend.compilation import tracing
from lightning_rl.backend.graph_passes import untraced
from lightning_rl.backend.kernels import fused_adam
from lightning_rl.core.optimizer import TraceableOptimizer
from lightning_rl.errors import CheckpointError

#: Steps between calls of `flush`, in which a moment of `NEGLIGIBLE` cannot decay to a subnormal number.
FLUSH_EVERY = 128
NEGLIGIBLE = 1e-25


class _Bank(NamedTuple):
    """The state of the parameters that one group last stepped, as the kernel and a graph take it."""

    generation: object
    ids: list[int]
    #: Their counts of steps in one vector, which one operation advances, and a view of each.
    counts: Tensor
    steps: list[Tensor]
    first: list[Tensor]
    second: list[Tensor]


class Adam(TraceableOptimizer):
    """A `torch.optim.Optimizer` with the update and state of `torch.optim.Adam`, which can also be compiled.

    When it is not compiled, it calls torch's fused kernel directly, which skips about 0.1 ms of checks and
    regrouping per step.

    Args:
        params: The parameters, or parameter groups that may each have their own `lr`, `betas` and `eps`.
        lr: The learning rate.
        betas: The decay rates of the running means of the gradient and of its square.
        eps: The ε that is added to the denominator.
    """

    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[dict[str, Any]],
        lr: float,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
    ) -> None:
        super().__init__(params, lr, betas, eps)

    @property
    def count(self) -> Tensor:
        """The most steps that any of `params` has taken."""
        return max((self._state_of(param)["step"] for param in self.params), default=torch.zeros(()))

    @property
    def first(self) -> list[Tensor]:
        """The running means of the gradients of `params`."""
        return [self._state_of(param)["exp_avg"] for param in self.params]

    @property
    def second(self) -> list[Tensor]:
        """The running means of their squares."""
        return [self._state_of(param)["exp_avg_sq"] for param in self.params]

    def _state_of(self, param: Tensor) -> dict[str, Tensor]:
        if not (state := self.state[param]):
            with untraced():
                state["step"] = param.new_zeros((), dtype=torch.float32)
                state["exp_avg"], state["exp_avg_sq"] = (param.new_zeros(param.shape) for _ in range(2))
        return state

    def _begin(self) -> None:
        super()._begin()
        self._banks: dict[int, _Bank] = {}

    def _bank(self, place: int, params: list[Tensor]) -> _Bank:
        bank, ids = self._banks.get(place), list(map(id, params))
        if bank is not None and bank.generation is self.generation() and bank.ids == ids:
            return bank
        states = list(map(self._state_of, params))
        steps = [state["step"] for state in states]
        if bank is None or list(map(id, steps)) != list(map(id, bank.steps)):
            with untraced():
                counts = torch.stack(steps).float()
                steps = list(counts.unbind())
            for state, step in zip(states, steps, strict=True):
                state["step"] = step
        else:
            counts = bank.counts
        first, second = ([state[key] for state in states] for key in ("exp_avg", "exp_avg_sq"))
        bank = self._banks[place] = _Bank(self.generation(), ids, counts, steps, first, second)
        return bank

    def move(self, place: int, params: list[Tensor], grads: list[Tensor], divisor: Tensor | None) -> None:
        bank, settings, group = self._bank(place, params), self.settings(place), self.param_groups[place]
        bank.counts.add_(1)
        if tracing():  # The compiler cannot fuse into the kernel below.
            _formula(params, grads, divisor, bank, settings)
            return
        # The kernel reads memory in order and ignores strides, so it gets only tensors in row order.
        in_order = [param.contiguous() for param in params]
        grads = [grad.contiguous() for grad in grads]
        if divisor is not None and len({grad.data_ptr() for grad in grads}) < len(grads):
            grads = [grad.clone() for grad in grads]  # It divides in place, and autograd shares equal ones.
        fused_adam(
            in_order,
            grads,
            bank.first,
            bank.second,
            [],
            bank.steps,
            lr=settings[0],
            beta1=float(group["betas"][0]),
            beta2=float(group["betas"][1]),
            weight_decay=0.0,
            eps=group["eps"],
            amsgrad=False,
            maximize=False,
            grad_scale=None if divisor is None else divisor.float(),
        )
        for param, moved in zip(params, in_order, strict=True):
            if moved is not param:
                param.copy_(moved)

    def flush(self) -> None:
        """Zero the moments that have all but vanished, as a dead unit's do.

        Rounding would keep them subnormal for good, and many CPUs take a hundred times as long over those.
        """
        for bank in self._banks.values():
            for moment in (*bank.first, *bank.second):
                moment.masked_fill_(moment.abs() < NEGLIGIBLE, 0)

    def state_dict(self) -> dict[str, Any]:
        """torch's, and the same tensors under format 1's names."""
        return {"count": self.count, "first": self.first, "second": self.second} | super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if "state" not in state_dict:  # Format 1 has one count, and nothing of frozen parameters.
            for param, *moments in zip(self.params, state_dict["first"], state_dict["second"], strict=True):
                self.state[param] = {"step": state_dict["count"]}
                self.state[param]["exp_avg"], self.state[param]["exp_avg_sq"] = moments
            state_dict = super().state_dict()
        super().load_state_dict(state_dict)
        for param, state in self.state.items():
            if any(state[key].shape != param.shape for key in ("exp_avg", "exp_avg_sq") if state):
                # The kernel would write past their ends.
                raise CheckpointError(
                    f"Adam's saved moments do not fit a parameter of shape {tuple(param.shape)}."
                )
            # Copied, since they may be another optimiser's, or mapped from a file, or in another order.
            for key, saved in state.items():
                state[key] = saved.to(param.device).clone(memory_format=torch.contiguous_format)


def _formula(
    params: list[Tensor], grads: list[Tensor], divisor: Tensor | None, bank: _Bank, settings: Tensor
) -> None:
    lr, beta1, rest1, beta2, rest2, eps = settings
    count = bank.counts
    scale = torch.ones_like(count) if divisor is None else (1 / divisor).expand_as(count)
    # Stacked, which makes the compiler compute them once instead of once per weight.
    scalars = torch.stack([lr / (1 - beta1**count), (1 - beta2**count).rsqrt(), scale])
    for param, grad, first, second, own in zip(
        params, grads, bank.first, bank.second, scalars.T, strict=True
    ):
        rate, correction, factor = own
        grad = grad * factor
        first.copy_(beta1 * first + rest1 * grad)
        second.copy_(beta2 * second + rest2 * grad * grad)
        param.sub_(rate * first / (second.sqrt() * correction + eps))
