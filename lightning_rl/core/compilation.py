"""Running a function of tensors as one compiled graph."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_flatten, tree_unflatten

from lightning_rl.errors import notices

# Below this many multiply-adds, a product is quicker as a fused loop than as a call into BLAS.
SMALL_PRODUCT = 2**17
OPTIONS = {
    "fallback_random": True,  # torch's own generator, so a seed means the same compiled and eager.
    "size_asserts": False,  # A graph is looked up by its inputs' shapes.
}


class Compiled:
    """Traces a function once per set of argument shapes and constants, and compiles it with Inductor.

    Gradients and in-place updates of the tensors that it closes over are part of the graph. As with JAX,
    Python values are fixed when traced: whatever changes between calls must be a tensor or an argument.
    `torch.compile` would guard against that, but its checks take three times as long as a small policy.
    If a graph cannot be built, say for want of a C++ compiler, the function runs eagerly.
    """

    def __init__(self, function: Callable[..., Any], what: str, **options: Any) -> None:
        self._function, self._what, self._options = function, what, OPTIONS | options
        self._graphs: dict[tuple[Any, ...], Callable[..., Any]] | None = {}

    def __call__(self, *args: Any) -> Any:
        if self._graphs is None:
            return self._function(*args)
        tensors: list[Tensor] = []
        signature: list[Any] = []
        _collect(args, tensors, signature)
        graph = self._graphs.get(key := tuple(signature))
        if graph is None:
            try:
                graph = self._graphs[key] = self._compile(args, tensors)
            except Exception as error:  # Tracing changes nothing, and a real fault will recur eagerly.
                reason = f"{type(error).__name__}: {error}".splitlines()[0][:160]
                notices.warning(f"Could not compile {self._what}, so it runs eagerly ({reason}).")
                self._graphs = None
                return self._function(*args)
        return graph(tensors)

    def _compile(self, args: Any, tensors: list[Tensor]) -> Callable[[list[Tensor]], Any]:
        leaves, structure = tree_flatten(args)
        returned = []

        def flat(*inputs: Tensor) -> list[Tensor]:
            given = iter(inputs)
            arguments = [next(given) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
            result = self._function(*tree_unflatten(arguments, structure))
            returned.append(list(result) if isinstance(result, dict) else None)
            return list(result.values() if isinstance(result, dict) else result)

        cuda = tensors[0].is_cuda
        rewrites = {} if cuda else {torch.ops.aten.addmm.default: _small_addmm}
        module = make_fx(flat, rewrites, "fake", _allow_non_fake_inputs=True)(*tensors)
        held, names = _lift_constants(module), returned[0]
        logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # It reports having no CUDA.
        with torch.no_grad(), torch.autocast(tensors[0].device.type, enabled=False):  # Casts are in the trace.
            kernel: Any = torch._inductor.compile(module, [*held, *tensors], self._options)

        def run(*inputs: Tensor) -> Any:
            return kernel(*held, *inputs)

        if cuda:
            from tensordict.nn import CudaGraphModule

            run = CudaGraphModule(run, warmup=3, device=tensors[0].device)
        if names is None:
            return lambda inputs: run(*inputs)
        return lambda inputs: dict(zip(names, run(*inputs), strict=True))


def _collect(value: Any, tensors: list[Tensor], signature: list[Any]) -> None:
    """`tree_flatten`'s order, at a fifth of its cost."""
    for part in value.values() if isinstance(value, dict) else value:
        if isinstance(part, Tensor):
            tensors.append(part.contiguous())
            signature.append((part.shape, part.dtype))
        elif isinstance(part, dict | tuple | list):
            _collect(part, tensors, signature)
        else:
            signature.append(part)


def _lift_constants(module: torch.fx.GraphModule) -> list[Tensor]:
    """Make the tensors that a trace closed over its first inputs, or the compiler would freeze them."""
    graph, inputs, held = module.graph, {}, []
    first = next(iter(graph.nodes))
    for node in graph.find_nodes(op="get_attr"):
        tensor = getattr(module, node.target)
        if id(tensor) not in inputs:
            with graph.inserting_before(first):
                inputs[id(tensor)] = graph.placeholder(f"held_{len(held)}")
            held.append(tensor.detach())
        node.replace_all_uses_with(inputs[id(tensor)])
        graph.erase_node(node)
    graph.set_codegen(torch.fx.graph.CodeGen())
    module.recompile()
    return held


def _small_addmm(bias: Tensor, x: Tensor, weight: Tensor) -> Any:
    if x.numel() * weight.shape[1] > SMALL_PRODUCT or x.dtype != torch.float32:
        return NotImplemented
    return (x.unsqueeze(1) * weight.t()).sum(-1) + bias
