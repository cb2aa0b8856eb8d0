"""Running a function of tensors as one compiled graph."""

import logging
import operator
import os
import shutil
import sys
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx
from torch.utils._pytree import tree_flatten, tree_unflatten

from lightning_rl.backend.graph_passes import (
    CPU_REWRITES,
    UndoWrites,
    UnfusedCells,
    lift_constants,
    lift_draws,
)
from lightning_rl.backend.pulse import PULSE
from lightning_rl.backend.shortcut import Shortcut
from lightning_rl.errors import notices

OPTIONS = {
    "fallback_random": True,  # torch's own generator, so a seed means the same compiled and eager.
    "pattern_matcher": False,  # It would undo `_biased_product`, and takes a tenth of the compiling.
    "alignment_asserts": False,
    "size_asserts": False,  # A graph is looked up by its inputs' shapes.
}

#: The most graphs of one function. More means that a Python value changes with every call.
MAX_GRAPHS = 16

#: Each is told what is about to be compiled, since that can take a minute.
watchers: list[Callable[[str], None]] = []

_CONTAINERS = (dict, tuple, list)
Guard = Callable[[], Hashable]
#: For each graph being traced, innermost last.
_guards: list[list[Guard]] = []
#: For each graph being traced, innermost last: who wants a value after each run, and that value.
_handovers: list[list[tuple[Callable[[Any], None], Any]]] = []
Callee = Callable[..., list[Tensor]]
#: For each graph being traced or run, innermost last: the functions that it calls, and their inputs' forms.
_callees: list[list[tuple[Callee, list[tuple[torch.Size, torch.dtype]]]]] = []
# The graph holds only a function's index, so that the compiler's cache recognises it in another process.
_library = torch.library.Library("lightning_rl", "FRAGMENT")
_library.define("call_out(int index, Tensor[] inputs, int[] sides, int[] axes) -> Tensor[]")


@torch.library.impl("lightning_rl::call_out", "CompositeExplicitAutograd", lib=_library)
def _run_callee(index: int, inputs: list[Tensor], sides: list[int], axes: list[int]) -> list[Tensor]:
    with torch.no_grad():
        return [part.contiguous() for part in _callees[-1][index][0](*inputs)]


@torch.library.register_fake("lightning_rl::call_out", lib=_library)
def _callee_outputs(index: int, inputs: list[Tensor], sides: list[int], axes: list[int]) -> list[Tensor]:
    remaining = iter(sides)
    return [inputs[0].new_empty([next(remaining) for _ in range(count)]) for count in axes]


def has_compiler() -> bool:
    """The one that Inductor would look for. Asking it would mean importing it, which takes seconds."""
    usual = {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++")
    return shutil.which((os.environ.get("CXX") or usual).split()[0]) is not None


def has_hooks(model: torch.nn.Module) -> bool:
    """Whether a module or a weight calls a function, which a graph would call only while it is traced."""
    kinds = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
    everywhere = (getattr(torch.nn.modules.module, f"_global_{kind}") for kind in kinds)
    own = (getattr(part, f"_{kind}") for part in model.modules() for kind in kinds)
    return any([*everywhere, *own, *(weight._backward_hooks for weight in model.parameters())])


def tracing() -> bool:
    return get_proxy_mode() is not None


def before_each_run(guard: Guard) -> None:
    """Have the graph being traced call `guard` before it runs, and be traced anew if the result changes."""
    if _guards and guard not in _guards[-1]:
        _guards[-1].append(guard)


def after_each_run(receive: Callable[[Any], None], value: object) -> None:
    """Have the graph being traced hand over a value after it runs: a tensor's latest, or else this one."""
    _handovers[-1].append((receive, value))


def can_call_out() -> bool:
    """Whether `Compiled` is tracing."""
    return bool(_callees) and tracing()


def call_out(function: Callee, inputs: list[Tensor], shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    """Put a call to `function` in the trace, not its operations. It must only return new tensors.

    A CUDA graph calls it once and replays the kernels that it launched, so it must always launch the same.
    """
    _callees[-1].append((function, [(part.shape, part.dtype) for part in inputs]))
    sides, axes = [side for shape in shapes for side in shape], list(map(len, shapes))
    return torch.ops.lightning_rl.call_out(len(_callees[-1]) - 1, inputs, sides, axes)


class _Graph(NamedTuple):
    run: Callable[[list[Tensor]], Any]
    guards: list[Guard]
    #: What the guards returned after the trace.
    expected: list[Hashable]


class Compiled:
    """Traces a function once per set of argument shapes and constants, and compiles it with Inductor.

    Gradients and in-place updates of the tensors that it closes over are part of the graph. As with JAX,
    Python values are fixed when traced: whatever changes between calls must be a tensor or an argument.
    `torch.compile` would guard against that, but its checks take three times as long as a small policy.
    If a graph cannot be built, say for want of a C++ compiler, the function runs eagerly.

    On CUDA it is replayed as a CUDA graph, unless it is `nested` in another, whose capture takes it in.
    """

    def __init__(self, function: Callable[..., Any], what: str, nested: bool = False, **options: Any) -> None:
        self._function, self._what, self._nested, self._options = function, what, nested, OPTIONS | options
        self._graphs: dict[tuple[Any, ...], _Graph] | None = {}

    def __call__(self, *args: Any) -> Any:
        if self._graphs is None:
            return self._function(*args)
        tensors: list[Tensor] = []
        signature: list[Any] = []
        _collect(args, tensors, signature)
        graph = self._graphs.get(key := tuple(signature))
        if graph is None or list(map(operator.call, graph.guards)) != graph.expected:
            _guards.append(guards := list[Guard]())
            try:
                if graph is None and len(self._graphs) >= MAX_GRAPHS:
                    raise ValueError(f"its arguments took over {MAX_GRAPHS} shapes or Python values")
                for watcher in () if self._nested else watchers:
                    watcher(self._what)
                with PULSE.excused():
                    run = self._compile(args, tensors)
                graph = self._graphs[key] = _Graph(run, guards, [guard() for guard in guards])
            except Exception as error:  # Tracing changes nothing, and a real fault will recur eagerly.
                say_eager(self._what, f"{type(error).__name__}: {error}".splitlines()[0][:160])
                graph = self._graphs = None
            finally:
                _guards.pop()
        return self._function(*args) if graph is None else graph.run(tensors)

    def _compile(self, args: Any, tensors: list[Tensor]) -> Callable[[list[Tensor]], Any]:
        leaves, structure = tree_flatten(args)
        returned, undo, device = [], UndoWrites(), tensors[0].device
        on_cpu, cuda = device.type == "cpu", device.type == "cuda"

        def flat(*inputs: Tensor) -> list[Tensor]:
            given = iter(inputs)
            arguments = [next(given) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
            with undo, nullcontext() if on_cpu else UnfusedCells():
                result = self._function(*tree_unflatten(arguments, structure))
            returned.append(list(result) if isinstance(result, dict) else None)
            handed = [value.detach() for _, value in _handovers[-1] if isinstance(value, Tensor)]
            return [*(result.values() if isinstance(result, dict) else result), *handed]

        _callees.append([])
        _handovers.append([])
        try:
            rewrites = CPU_REWRITES if on_cpu else {}
            module = make_fx(flat, rewrites, "fake", _allow_non_fake_inputs=True)(*tensors)
        finally:
            undo.restore()
            callees, handovers = _callees.pop(), _handovers.pop()
        draws = lift_draws(module)
        (module, held), names = lift_constants(module), returned[0]
        with torch.random.fork_rng([device.index] if cuda else []):
            examples: list[Any] = [*held, *(draw() for draw in draws), *tensors]
            for callee, forms in callees:
                # So that it compiles now. Once called from the graph, it could not trace a gradient.
                with torch.no_grad():
                    callee(*(torch.zeros(shape, dtype=dtype, device=device) for shape, dtype in forms))
        logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # It reports having no CUDA.
        with torch.no_grad(), torch.autocast("cuda" if cuda else "cpu", enabled=False):  # Already traced.
            # Unlike `torch._inductor.compile`, this finds a graph that an earlier run left in the cache.
            kernel: Any = torch._inductor.standalone_compile(
                module,
                examples,
                dynamic_shapes="from_example_inputs",
                options={"config_patches": self._options},
            )

        call = Shortcut(kernel) if on_cpu else lambda inputs: kernel(*inputs)

        def launch(*inputs: Tensor) -> Any:
            return call([*held, *map(operator.call, draws), *inputs])

        def launch_with_callees(*inputs: Tensor) -> Any:
            _callees.append(callees)
            try:
                return launch(*inputs)
            finally:
                _callees.pop()

        run: Callable[..., Any] = launch_with_callees if callees else launch
        if cuda and not self._nested:
            from tensordict.nn import CudaGraphModule

            run = CudaGraphModule(run, warmup=3, device=device)
        if handovers:
            run = partial(_hand_over, run, handovers)
        if names is None:
            return lambda inputs: run(*inputs)
        return lambda inputs: dict(zip(names, run(*inputs), strict=True))


def _hand_over(
    run: Callable[..., Any], handovers: list[tuple[Callable[[Any], None], Any]], *inputs: Tensor
) -> list[Tensor]:
    outputs = list(run(*inputs))
    count = len(outputs) - sum(isinstance(value, Tensor) for _, value in handovers)
    handed = iter(outputs[count:])
    for receive, value in handovers:
        receive(next(handed) if isinstance(value, Tensor) else value)
    return outputs[:count]


def say_eager(what: str, reason: str) -> None:
    notices.warning(f"Could not compile {what}, so it runs eagerly ({reason}).")


def _collect(value: Any, tensors: list[Tensor], signature: list[Any]) -> None:
    """`tree_flatten`'s order, at a fifth of its cost."""
    named = isinstance(value, dict)
    signature.append(tuple(value) if named else len(value))
    for part in value.values() if named else value:
        if isinstance(part, Tensor):
            tensors.append(part.contiguous())
            signature += part.shape, part.dtype
        elif isinstance(part, _CONTAINERS):
            _collect(part, tensors, signature)
        else:
            signature += type(part), part  # 1 equals True and 1.0, but may trace otherwise.
