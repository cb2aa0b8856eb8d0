"""Tracing without side effects, and changes to a traced graph before it is compiled."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.fx import GraphModule
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from lightning_rl.backend import onednn

# A product with a side this short, or this few multiply-adds, is not worth a call into BLAS.
THIN, SMALL = 4, 2**16
#: A loop is slow unless this many numbers lie side by side.
LANES = 16
aten = torch.ops.aten
DRAWS: dict[Any, Callable[..., Tensor]] = {
    aten.rand.default: torch.rand,
    aten.rand_like.default: torch.rand,
    aten.randn.default: torch.randn,
    aten.randn_like.default: torch.randn,
}


def untraced() -> AbstractContextManager[Any]:
    """For making and writing real tensors in the midst of a trace."""
    return _disable_current_modes()


class UndoWrites(TorchDispatchMode):
    """A trace on fake tensors still runs arithmetic whose inputs are all real, such as `count.add_(1)`."""

    def __init__(self) -> None:
        super().__init__()
        self._originals: list[tuple[Tensor, Tensor]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func._schema.is_mutable and isinstance(args[0], Tensor) and not isinstance(args[0], FakeTensor):
            with untraced():
                self._originals.append((args[0], args[0].detach().clone()))
        return func(*args, **(kwargs or {}))

    def restore(self) -> None:
        for tensor, original in reversed(self._originals):
            tensor.detach().copy_(original)


class UnfusedCells(TorchFunctionMode):
    """Writes a GRU cell out. CUDA's fused kernel has no rule for fake tensors, and nothing fuses into it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_gru_cell if func is torch.gru_cell else func)(*args, **(kwargs or {}))


def _gru_cell(
    input: Tensor,
    hx: Tensor,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> Tensor:
    """With the names of `torch.gru_cell`. The gates are the reset, the update and the candidate."""
    seen, kept = F.linear(input, w_ih, b_ih).chunk(3, -1), F.linear(hx, w_hh, b_hh).chunk(3, -1)
    reset, update = (seen[0] + kept[0]).sigmoid(), (seen[1] + kept[1]).sigmoid()
    candidate = (seen[2] + reset * kept[2]).tanh()
    return candidate + update * (hx - candidate)


def lift_draws(module: GraphModule) -> list[Callable[[], Tensor]]:
    """Make random draws inputs, in their order. Inside, each costs ten times more and splits the kernel."""
    graph, draws = module.graph, list[Callable[[], Tensor]]()
    first = next(iter(graph.nodes))
    for node in list(graph.nodes):
        if node.target in DRAWS:
            like = node.meta["val"]
            draws.append(partial(DRAWS[node.target], like.shape, dtype=like.dtype, device=like.device))
            with graph.inserting_before(first):
                node.replace_all_uses_with(graph.placeholder(f"draw_{len(draws)}"))
            graph.erase_node(node)
    return draws


def lift_constants(module: GraphModule) -> tuple[GraphModule, list[Tensor]]:
    """Make the tensors that a trace closed over its first inputs, or the compiler would freeze them."""
    graph, inputs, held = module.graph, dict[int, Any](), list[Tensor]()
    first = next(iter(graph.nodes))
    for node in graph.find_nodes(op="get_attr"):
        tensor = getattr(module, str(node.target))
        if (key := id(tensor)) not in inputs:
            with graph.inserting_before(first):
                inputs[key] = graph.placeholder(f"held_{len(held)}")
            held.append(tensor.detach())
        node.replace_all_uses_with(inputs[key])
        graph.erase_node(node)
    graph.set_codegen(torch.fx.graph.CodeGen())
    return GraphModule({}, graph), held


def _product(a: Tensor, b: Tensor) -> Any:
    """A thin or small matrix product as a loop, which fuses with its neighbours where a BLAS call cannot.

    A large one goes to the quicker library.
    """
    (rows, inner), columns = a.shape[-2:], b.shape[-1]
    if a.dtype != torch.float32 or (min(rows, inner, columns) > THIN and rows * inner * columns > SMALL):
        return onednn.product(a, b) if onednn.is_quicker(a, b) else NotImplemented
    if columns < LANES <= min(rows, inner) and a.stride(-1) != 1:  # A first layer's gradient.
        return NotImplemented
    return (a.unsqueeze(-2) * b.mT.unsqueeze(-3)).sum(-1)


def _biased_product(bias: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """BLAS would first copy the bias into the output; added after, it joins the activation's loop."""
    product = _product(a, b)
    return (a @ b if product is NotImplemented else product) + bias


def _norms(tensors: list[Tensor], order: float = 2, dtype: Any = None) -> list[Tensor]:
    return [torch.linalg.vector_norm(tensor, order, dtype=dtype) for tensor in tensors]


def _tanh(x: Tensor) -> Tensor:
    """Through exp, which is several times quicker and within 2e-7."""
    return (2 * torch.sigmoid(2 * x.float()) - 1).to(x.dtype)


def _elu_(x: Tensor, *scales: float) -> Any:
    """Through exp, which is several times quicker than expm1 and within 1e-7."""
    return NotImplemented if scales else x.copy_(torch.where(x > 0, x, x.exp() - 1))


CPU_REWRITES: dict[Any, Callable[..., Any]] = {
    aten.mm.default: _product,
    aten.bmm.default: _product,
    aten.addmm.default: _biased_product,
    aten.baddbmm.default: _biased_product,
    aten._foreach_norm.Scalar: _norms,
    aten.tanh.default: _tanh,
    aten.elu_.default: _elu_,
}
