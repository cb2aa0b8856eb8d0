"""One estimate of a run's memory. A part is added before it is allocated, and refused if all cannot fit."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from lightning_rl.backend.limits import free_memory
from lightning_rl.errors import TooLarge

CPU = torch.device("cpu")
#: A weight, its gradient and Adam's two moments.
COPIES_OF_WEIGHTS = 4
FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn)


class Part(NamedTuple):
    size: float
    what: str
    #: The options that make it smaller.
    options: str
    device: torch.device = CPU


class Estimate:
    """Goes by what was free when the first part was added: a replay takes its memory only as it fills."""

    def __init__(self, ranks: int = 1) -> None:
        """`ranks` is how many learners share this machine's main memory."""
        self.parts: dict[str, Part] = {}
        self._ranks = ranks
        self._free: dict[str, float] = {}

    def add(self, key: str, part: Part) -> None:
        """It replaces an earlier part of that key."""
        self.parts[key], kind = part, part.device.type
        if kind not in self._free:
            cuda = kind == "cuda"
            self._free[kind] = (
                torch.cuda.mem_get_info(part.device)[0] if cuda else free_memory() / self._ranks
            )
        beside = [other for other in self.parts.values() if other.device.type == kind]
        if (total := sum(other.size for other in beside)) > self._free[kind]:
            largest, where = max(beside), " on the GPU" * (kind == "cuda")
            each = " for each rank" * (self._ranks > 1 and not where)
            raise TooLarge(
                f"This run needs at least {_amount(total)} of memory{where}, of which "
                f"{_amount(largest.size)} is for {largest.what}, and {_amount(self._free[kind])} is "
                f"free{each}. Lower {largest.options}."
            )


def _amount(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.0f} MiB"


class CountingWeights(TorchFunctionMode):
    """Adds each tensor that is about to be made to an estimate, whichever network or option it comes from.

    `options` are the run's, by their flags. The largest size among them gets the blame.
    """

    def __init__(self, estimate: Estimate, options: Mapping[str, Any], device: torch.device) -> None:
        super().__init__()
        self._estimate, self._device, self._size = estimate, device, 0
        self._sizes = {name: size for name, value in options.items() if (size := _largest(value)) > 1}
        self._longest = 0
        #: The outputs of all layers together, for one input.
        self.width = 0

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        shape = args[0] if args and isinstance(args[0], Sequence) else args
        if func in FACTORIES and shape and all(isinstance(side, int) for side in shape):
            self._size += 4 * math.prod(shape)
            self._longest = max(self._longest, *shape)
            if func is torch.empty and len(shape) == 1:
                self.width += shape[0]
            part = Part(COPIES_OF_WEIGHTS * self._size, "the networks", self.culprit, self._device)
            self._estimate.add("networks", part)
        return func(*args, **kwargs or {})

    @property
    def culprit(self) -> str:
        """The largest option that the longest side of a tensor is a multiple of."""
        within = {name: size for name, size in self._sizes.items() if self._longest % size == 0}
        return max(within, key=within.__getitem__, default="--model.hidden, or the observations' size")


def _largest(value: object) -> int:
    if isinstance(value, Mapping | list | tuple):
        return max(map(_largest, value.values() if isinstance(value, Mapping) else value), default=0)
    return value if isinstance(value, int) else 0
