"""Running a gradient step as one compiled graph."""

from collections.abc import Callable
from typing import Any

import torch

from lightning_rl.errors import notices


class CompiledStep:
    """A step's forward pass, gradients, clipping and optimiser in one graph; eager if that fails."""

    def __init__(self, step: Callable[..., Any], device: torch.device) -> None:
        import torch._dynamo

        self._eager = step
        self._cuda = device.type == "cuda"
        # torch's own random kernels, so that a seed means the same compiled and eager.
        options: dict[str, Any] = {"fallback_random": True, "triton.cudagraphs": self._cuda}
        self._compiled: Callable[..., Any] | None = torch.compile(
            step, fullgraph=True, dynamic=False, options=options
        )
        torch._dynamo.config.trace_autograd_ops = True

    def __call__(self, *args: Any) -> dict[str, torch.Tensor]:
        if self._compiled is None:
            return self._eager(*args)
        try:
            if self._cuda:
                torch.compiler.cudagraph_mark_step_begin()
                # The next replay of a CUDA graph overwrites its outputs.
                return {name: value.clone() for name, value in self._compiled(*args).items()}
            return self._compiled(*args)
        except (torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit) as error:
            # The graph is whole or absent, so nothing has been applied yet.
            reason = str(error).strip().splitlines()[0][:160]
            notices.warning(f"Could not compile the update, so it runs eagerly ({reason}).")
            self._compiled = None
            return self._eager(*args)
