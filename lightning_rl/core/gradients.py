"""From gradients to an optimiser's step: clipping, and Lightning's hooks around it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.optim import Optimizer

from lightning_rl.backend.kernels import norms
from lightning_rl.backend.lightning_internals import call_hook
from lightning_rl.core.optimizer import TraceableOptimizer, trainable

OWN_CLIPPING = "configure_gradient_clipping"
#: With none of these overridden, no `.grad` is set and no hook is called.
GRADIENT_HOOKS = (
    *("on_before_backward", "on_after_backward", "on_before_optimizer_step", "on_before_zero_grad"),
    OWN_CLIPPING,
)


class Clipping(NamedTuple):
    limit: float | None
    by_value: bool = False


def apply_gradients(
    optimizer: Optimizer, params: Sequence[Tensor], grads: Sequence[Tensor], clipping: Clipping
) -> None:
    """`params` are all of the optimiser's that are not frozen."""
    limit, excess = clipping.limit, None
    if limit is not None and clipping.by_value:
        grads = [grad.clamp(-limit, limit) for grad in grads]
    elif limit is not None:
        excess = (torch.linalg.vector_norm(torch.stack(norms(list(grads)))) / limit).clamp(min=1)
    if isinstance(optimizer, TraceableOptimizer):
        optimizer.apply(grads, excess)
        return
    optimizer.zero_grad()  # A weight that was frozen since would move by its last gradient.
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad if excess is None else grad / excess
    optimizer.step()


def apply_with_hooks(
    module: LightningModule,
    optimizer: Optimizer,
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    clipping: Clipping | None,
) -> None:
    """The step goes by what the hooks leave in `.grad`. With no `clipping`, the module does its own."""
    trainer = module.trainer
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad.clone()  # Autograd shares equal ones, and a hook may change one in place.
    call_hook(trainer, "on_after_backward")
    call_hook(trainer, "on_before_optimizer_step", optimizer)
    if clipping is None:
        module.configure_gradient_clipping(
            optimizer, trainer.gradient_clip_val, trainer.gradient_clip_algorithm
        )
    left = [param.grad for param in params]
    if any(grad is None for grad in left):  # Such a weight must not move, not even by momentum.
        if clipping is not None and clipping.limit is not None:
            clip = torch.nn.utils.clip_grad_value_ if clipping.by_value else torch.nn.utils.clip_grad_norm_
            clip(params, clipping.limit)
        optimizer.step()
    else:
        apply_gradients(optimizer, params, [x for x in left if x is not None], clipping or Clipping(None))
    call_hook(trainer, "on_before_zero_grad", optimizer)
    optimizer.zero_grad()


def loss_with(grads: Mapping[str, Tensor], optimizer: Optimizer) -> Tensor:
    """A loss that has these gradients, which are named by their places among the trainable weights."""
    terms = [(param * grads[str(place)]).sum() for place, param in enumerate(trainable(optimizer))]
    return torch.stack(terms).sum() if terms else torch.zeros(())
