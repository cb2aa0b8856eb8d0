"""Calling Inductor's code without the eight layers around it, which take as long as a small policy."""

import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


class Shortcut:
    """Watches a compiled graph's first run. If the layers only handed its tensors on, they are left out."""

    def __init__(self, kernel: Callable[..., Sequence[Tensor]]) -> None:
        self._kernel, self._watched = kernel, False
        self.direct: Callable[[list[Tensor]], Sequence[Tensor]] | None = None

    def __call__(self, inputs: list[Tensor]) -> Sequence[Tensor]:
        if self.direct is None:
            return self._kernel(*inputs) if self._watched else self._watch(inputs)
        if not torch.is_grad_enabled():
            return self.direct(inputs)
        with torch.no_grad():
            return self.direct(inputs)

    def _watch(self, inputs: list[Tensor]) -> Sequence[Tensor]:
        self._watched = True
        kind: Any = getattr(sys.modules.get("torch._inductor.output_code"), "CompiledFxGraph", None)
        if kind is None:
            return self._kernel(*inputs)
        usual, runs = kind.__call__, []

        def watched(graph: Any, given: list[Tensor]) -> Any:
            unchanged = _same(given, inputs)  # Now, since it empties the list.
            results = usual(graph, given)
            runs.append((graph, unchanged, list(results)))
            return results

        kind.__call__ = watched
        try:
            outputs = self._kernel(*inputs)
        finally:
            kind.__call__ = usual
        if runs and runs[-1][1] and _same(runs[-1][2], outputs):  # Graphs that it calls end before it.
            self.direct = getattr(runs[-1][0], "current_callable", None)
        return outputs


def _same(these: Sequence[object], those: Sequence[object]) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))
