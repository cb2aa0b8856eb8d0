"""Large matrix products by oneDNN, on the processors where torch's own choice, MKL, is slow.

MKL leaves AVX-512 unused on AMD's processors, where oneDNN's products then take half its time.
"""

import functools

import torch
from torch import Tensor

#: With fewer multiply-adds, rearranging the operands costs what the quicker product saves.
LARGE = 2**22

# An operation of our own, since Inductor would always make both operands contiguous for torch's.
_library = torch.library.Library("lightning_rl", "FRAGMENT")
_library.define("product(Tensor a, Tensor b) -> Tensor")


@torch.library.impl("lightning_rl::product", "CPU", lib=_library)
def _run(a: Tensor, b: Tensor) -> Tensor:
    # Weights that are sliced or expanded would get oneDNN's reference kernel, a thousand times slower.
    weights = b.T if b.is_contiguous() else b.T.contiguous()
    return torch.ops.mkldnn._linear_pointwise.default(a, weights, None, "none", [], "")


@torch.library.register_fake("lightning_rl::product", lib=_library)
def _output(a: Tensor, b: Tensor) -> Tensor:
    return a.new_empty(a.shape[0], b.shape[1])


@functools.cache
def suits_processor() -> bool:
    return (
        torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and torch.cpu.get_capabilities()["cpu_name"].startswith("AMD")
    )


def is_quicker(a: Tensor, b: Tensor) -> bool:
    size = a.shape[-2] * a.shape[-1] * b.shape[-1]
    wanted = a.dtype == torch.float32 and size >= LARGE and bool(torch.backends.mkldnn.enabled)
    return wanted and suits_processor()


def product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` for two matrices or two stacks of them, with no gradient."""
    return torch.ops.lightning_rl.product(a, b) if a.ndim == 2 else torch.stack(list(map(product, a, b)))
