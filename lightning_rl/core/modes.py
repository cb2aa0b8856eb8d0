"""Train and eval modes: dropout and batch statistics are live only in the passes that learn."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

#: Layers that act alike in both modes. Leaving one out only costs time.
MODELESS = (
    *(nn.Linear, nn.Conv2d, nn.ConvTranspose2d, nn.GRUCell, nn.ReLU, nn.SiLU, nn.RMSNorm, nn.Flatten),
    *(nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList),
)
#: Our own modules hold any mode in a layer of torch's, and so do those that we take from TorchRL.
MODELESS_PACKAGES = ("lightning_rl.", "torchrl.modules.models.model_based")
BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)

Flags = list[tuple[nn.Module, bool]]


def _flags(module: nn.Module) -> Flags:
    """Parents first. A part that two parents share comes after each, since either's `train` reaches it."""
    return [(part, part.training) for _, part in module.named_modules(remove_duplicate=False)]


def _restore(flags: Flags) -> None:
    """Through `train`, which authors override. A part's own mode then prevails over its parent's."""
    for part, training in flags:
        if part.training != training:
            part.train(training)


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Eval mode for a while, after which each part has the mode that it had."""
    flags = _flags(module)
    module.eval()
    try:
        yield
    finally:
        _restore(flags)


def modal_parts(module: nn.Module) -> list[nn.Module]:
    """The parts that may act differently in train mode."""
    return [
        part
        for part in module.modules()
        if type(part) not in MODELESS and not type(part).__module__.startswith(MODELESS_PACKAGES)
    ]


class Modes:
    """Keeps an algorithm's networks in eval mode, and gives them their author's modes while they learn.

    Switching is not free, so networks with no modal part, such as all built-in ones, are left alone.
    """

    def __init__(self) -> None:
        self._networks: list[nn.Module] = []
        self._authored: dict[nn.Module, bool] = {}
        self._parts: list[nn.Module] = []
        self._hooked: list[nn.Module] = []

    def __bool__(self) -> bool:
        """Whether the mode can make any difference."""
        return bool(self._networks)

    def take_over(self, algorithm: nn.Module) -> None:
        """Note the modes of the parts not seen before, and put all in eval mode."""
        self._networks = [child for child in algorithm.children() if modal_parts(child)]
        given = [flag for network in self._networks for flag in _flags(network)]
        for network in self._networks:
            network.train()  # An author may freeze parts by overriding this.
        self._authored = {part: self._authored.get(part, was and part.training) for part, was in given}
        self._parts = [part for part, _ in given]
        # A scripted module takes no hooks, and follows the module around it.
        modal = dict.fromkeys(part for network in self._networks for part in modal_parts(network))
        self._hooked = [part for part in modal if not isinstance(part, torch.jit.ScriptModule)]
        self.rest()

    def rest(self) -> None:
        for network in self._networks:
            network.eval()

    def keeps_statistics(self, module: nn.Module) -> bool:
        """Whether a pass in train mode could change any of its buffers, as batch norm does."""
        return any(self._authored.get(part) and [*part.buffers(False)] for part in modal_parts(module))

    @contextmanager
    def authored(self) -> Iterator[None]:
        """The author's modes. What the code inside changes of them is kept for the next time."""
        _restore([(part, self._authored[part]) for part in self._parts])
        try:
            yield
        finally:
            self._authored = {part: part.training for part in self._authored}
            self.rest()

    @contextmanager
    def learning(self) -> Iterator[None]:
        """The author's modes, but eval mode for every call of a module that takes no gradient."""
        # For each call under way, what to restore after it.
        calls: list[Flags] = []

        def before(module: nn.Module, args: tuple[Any, ...]) -> None:
            calls.append([])
            # The outermost call decides: a `no_grad` inside an encoder is its author's business.
            if (len(calls) == 1 and not torch.is_grad_enabled()) or _lone_row(module, args):
                calls[-1] = _flags(module)
                module.eval()

        def after(*_: Any) -> None:
            _restore(calls.pop())

        with self.authored(), ExitStack() as hooks:
            for part in self._hooked:
                hooks.enter_context(part.register_forward_pre_hook(before, prepend=True))
                hooks.enter_context(part.register_forward_hook(after, always_call=True))
            yield


def _lone_row(module: nn.Module, args: tuple[Any, ...]) -> bool:
    """One value per channel has no spread, so batch norm must go by its running statistics."""
    return isinstance(module, BATCH_NORMS) and bool(args) and args[0].numel() == module.num_features
