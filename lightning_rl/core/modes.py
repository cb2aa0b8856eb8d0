"""Train and eval modes: dropout and batch statistics are live only in the passes that learn."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

#: Layers that act alike in both modes. Leaving one out only costs time.
MODELESS = (
    *(nn.Linear, nn.Conv2d, nn.ConvTranspose2d, nn.GRUCell, nn.ReLU, nn.SiLU, nn.RMSNorm, nn.Flatten),
    *(nn.LayerNorm, nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList),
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

    def modal(part: nn.Module) -> bool:
        if type(part) in MODELESS:
            return bool([*part.buffers(False)])  # As under `spectral_norm`.
        return not type(part).__module__.startswith(MODELESS_PACKAGES)

    return list(filter(modal, module.modules()))


def _trains(module: nn.Module) -> bool:
    return any(param.requires_grad for param in module.parameters())


class Modes:
    """Keeps an algorithm's networks in eval mode, and gives them their author's modes while they learn.

    Switching is not free, so networks with no modal part, such as all built-in ones, are left alone.
    """

    def __init__(self) -> None:
        self._networks: list[nn.Module] = []
        self._parts: list[nn.Module] = []
        self._modal: set[nn.Module] = set()
        self._built: dict[nn.Module, bool] = {}
        self._authored: dict[nn.Module, bool] = {}
        #: The parts that have had weights to train.
        self._trained: set[nn.Module] = set()

    def __bool__(self) -> bool:
        """Whether the mode can make any difference."""
        return bool(self._networks)

    def note_built(self, algorithm: nn.Module) -> None:
        self._built = dict(_flags(algorithm))

    def take_over(self, algorithm: nn.Module) -> None:
        """Note the modes of the parts not seen before, and put all in eval mode."""
        self._networks = [child for child in algorithm.children() if modal_parts(child)]
        given = [flag for network in self._networks for flag in _flags(network)]
        if not algorithm.training:  # A caller's `eval` of the whole says nothing of what should learn.
            given = [(part, self._built.get(part, was)) for part, was in given]
        for network in self._networks:
            network.train()  # An author may freeze parts by overriding this.
        self._authored = {part: self._authored.get(part, was and part.training) for part, was in given}
        self._parts = [part for part, _ in given]
        self._modal = {part for network in self._networks for part in modal_parts(network)}
        self._trained |= set(filter(_trains, self._parts))
        self.rest()

    def rest(self) -> None:
        for network in self._networks:
            network.eval()

    def flags(self) -> tuple[bool, ...]:
        return tuple(part.training for part in self._parts)

    def keeps_statistics(self, module: nn.Module) -> bool:
        """Whether a pass in train mode could change any of its buffers, as batch norm does."""
        return any(self._authored.get(part) and [*part.buffers(False)] for part in modal_parts(module))

    @contextmanager
    def authored(self) -> Iterator[None]:
        """The author's modes. What the code inside changes of them is kept for the next time."""
        # Between rounds an `eval` leaves no trace, so there it is by its weights that a part is frozen.
        frozen = {inner for part in self._trained if not _trains(part) for inner in part.modules()}
        _restore([(part, self._authored[part] and part not in frozen) for part in self._parts])
        try:
            yield
        finally:
            self._authored |= {part: part.training for part in self._parts if part not in frozen}
            self.rest()

    @contextmanager
    def learning(self) -> Iterator[None]:
        """The author's modes, but eval mode for every call of a module that takes no gradient."""
        # For each call under way, what to restore after it.
        calls: list[Flags] = []

        def before(module: nn.Module, args: tuple[Any, ...]) -> None:
            if module in self._modal:
                calls.append([])
                # The outermost call decides: a `no_grad` inside an encoder is its author's business.
                if (len(calls) == 1 and not torch.is_grad_enabled()) or _lone_row(module, args):
                    calls[-1] = _flags(module)
                    module.eval()

        def after(module: nn.Module, *_: Any) -> None:
            if module in self._modal:
                _restore(calls.pop())

        # Global hooks, since a module's own would be copied and pickled with it.
        with (
            self.authored(),
            register_module_forward_pre_hook(before),
            register_module_forward_hook(after, always_call=True),
        ):
            yield


@contextmanager
def as_when_acting(policy: nn.Module) -> Iterator[None]:
    """Eval mode for passes that take gradients. cuDNN gives a recurrent layer none in that mode."""
    with evaluating(policy):
        for part in policy.modules():
            if isinstance(part, nn.RNNBase) and not part.dropout:
                part.train()
        yield


def _lone_row(module: nn.Module, args: tuple[Any, ...]) -> bool:
    """One value per channel has no spread, so batch norm must go by its running statistics."""
    return isinstance(module, BATCH_NORMS) and bool(args) and args[0].numel() == module.num_features
