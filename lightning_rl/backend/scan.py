"""Loops over time whose body is compiled once, where a trace would repeat it for every step."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

from lightning_rl.backend.compilation import Compiled, call_out, can_call_out

#: Maps the carry and one step's inputs to the next carry, then any other outputs; all float32.
Step = Callable[..., Sequence[Tensor]]


def scan(step: Step, carry: Tensor, inputs: Sequence[Tensor], weights: Iterable[Tensor]) -> Sequence[Tensor]:
    """Run `step` along the first axis of `inputs`, and stack each of its outputs.

    `weights` are the parameters that `step` reads. A compiled gradient runs each step again, so a step that
    is differentiated must take its random numbers as inputs.
    """
    if not can_call_out():
        return _unroll(step, carry, inputs)
    return _Scan.apply(step, len(inputs), carry, *inputs, *weights)


def _unroll(step: Step, carry: Tensor, inputs: Sequence[Tensor]) -> list[Tensor]:
    outputs = []
    for given in zip(*inputs, strict=True):
        outputs.append(step(carry, *given))
        carry = outputs[-1][0]
    return [torch.stack(parts) for parts in zip(*outputs, strict=True)]


class _Scan(torch.autograd.Function):
    """In the trace, the whole loop is one call, and its gradient another."""

    @staticmethod
    def forward(ctx: Any, step: Step, count: int, carry: Tensor, *rest: Tensor) -> tuple[Tensor, ...]:
        inputs, compiled = rest[:count], Compiled(step, "a loop", nested=True)
        with disable_proxy_modes_tracing():
            shapes = [(len(inputs[0]), *part.shape) for part in step(carry, *(part[0] for part in inputs))]

        def run(carry: Tensor, *rest: Tensor) -> list[Tensor]:
            return _unroll(compiled, carry, rest[:count])

        # The weights go along only so that the graph does not update them first.
        outputs = call_out(run, [carry, *rest], shapes)
        ctx.step, ctx.weights = step, rest[count:]
        ctx.save_for_backward(carry, outputs[0], *inputs)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        carry, carries, *inputs = ctx.saved_tensors
        step, weights, count = ctx.step, ctx.weights, len(inputs)

        def step_back(given: list[Tensor], grads: list[Tensor], later: Tensor, sums: list[Tensor]) -> Any:
            """The gradients of the carry and the inputs, then the weights' sums so far."""
            given = [part.detach().requires_grad_() for part in given]
            with torch.enable_grad():
                outputs, wanted = step(*given), [grads[0] + later, *grads[1:]]
                found = torch.autograd.grad(outputs, [*given, *weights], wanted, materialize_grads=True)
            return [*found[: 1 + count], *map(torch.add, sums, found[1 + count :])]

        compiled = Compiled(step_back, "a loop's gradient", nested=True)

        def run(*tensors: Tensor) -> list[Tensor]:
            steps = list(zip(*tensors[: 1 + count + len(grads)], strict=True))
            later, sums, found = torch.zeros_like(steps[0][0]), list(map(torch.zeros_like, weights)), []
            for parts in reversed(steps):
                later, *rest = compiled(parts[: 1 + count], parts[1 + count :], later, sums)
                found.append(rest[:count])
                sums = rest[count:]
            return [later, *(torch.stack(parts[::-1]) for parts in zip(*found, strict=True)), *sums]

        before = torch.cat([carry.unsqueeze(0), carries[:-1]])
        shapes = [part.shape for part in (carry, *inputs, *weights)]
        return None, None, *call_out(run, [before, *inputs, *grads, *weights], shapes)
