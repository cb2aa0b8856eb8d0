"""The base of optimisers whose step can be part of a compiled update."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from lightning_rl.backend.compilation import before_each_run
from lightning_rl.backend.graph_passes import untraced
from lightning_rl.backend.kernels import note_step
from lightning_rl.errors import ConfigError

Group = dict[str, Any]
#: Options of `torch.optim.Adam` that a parameter group may name, and that would else be ignored.
UNSUPPORTED = ("weight_decay", "amsgrad", "maximize")


def trainable(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"] if param.requires_grad]


class TraceableOptimizer(torch.optim.Optimizer):
    """Takes gradients as an argument. A graph reads the settings from tensors, so they can change."""

    def __init__(self, params: Any, lr: float, betas: tuple[float, float], eps: float) -> None:
        self._begin()
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps})

    def _begin(self) -> None:
        #: By a group's place: its settings when last read, and the same as a tensor.
        self._published: dict[int, tuple[tuple[float, ...], Tensor]] = {}
        #: The state's tensors when last looked at, kept so that their ids stay theirs; and those ids.
        self._seen: tuple[list[Any], list[int]] = [], []
        self._generation = object()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._begin()

    def add_param_group(self, param_group: Group) -> None:
        self._refuse_options(param_group)
        super().add_param_group(param_group)

    def _refuse_options(self, group: Group) -> None:
        if option := next(filter(group.get, UNSUPPORTED), None):
            raise ConfigError(f"{type(self).__name__} has no {option}. Use an optimiser of torch.optim.")

    @property
    def params(self) -> list[Tensor]:
        """Those that are not frozen now."""
        return trainable(self)

    def move(self, place: int, params: list[Tensor], grads: list[Tensor], divisor: Tensor | None) -> None:
        """Step some parameters of the group at `place`."""
        raise NotImplementedError

    @torch.no_grad()
    def apply(self, grads: Sequence[Tensor], divisor: Tensor | None = None) -> None:
        """One step on `grads / divisor`, which has a tensor for each of `params`."""
        before_each_run(self._refresh)
        given = iter(grads)
        for place, group in enumerate(self.param_groups):
            if params := [param for param in group["params"] if param.requires_grad]:
                self.move(place, params, list(itertools.islice(given, len(params))), divisor)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """One step on the parameters that have a `.grad`."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        before_each_run(self._refresh)
        for place, group in enumerate(self.param_groups):
            if params := [param for param in group["params"] if param.grad is not None]:
                self.move(place, params, [param.grad for param in params], None)
        return loss

    def settings(self, place: int) -> Tensor:
        """A group's lr, β₁, 1 − β₁, β₂, 1 − β₂ and ε."""
        note_step(self)
        self._refuse_options(group := self.param_groups[place])
        beta1, beta2 = map(float, group["betas"])
        now = (float(group["lr"]), beta1, 1 - beta1, beta2, 1 - beta2, float(group["eps"]))
        was, tensor = self._published.get(place, (None, None))
        if now != was:
            like = group["params"][0]
            with untraced():
                fresh = like.new_tensor(now, dtype=torch.promote_types(like.dtype, torch.float32))
                tensor = fresh if tensor is None else tensor.copy_(fresh)
            self._published[place] = now, tensor
        return cast(Tensor, tensor)

    def change_rates(self, change: Callable[[Tensor], Tensor]) -> None:
        """Map each group's learning rate to a new one on its device, until `keep_rates`. It can be traced."""
        for place in range(len(self.param_groups)):
            settings = self.settings(place)
            settings.copy_(torch.cat([change(settings[:1]), settings[1:]]))

    def keep_rates(self) -> None:
        """Read the changed rates back into `param_groups`, where checkpoints and callbacks find them."""
        for place, group in enumerate(self.param_groups):
            group["lr"] = self.settings(place)[0].item()
            self.settings(place)

    def _refresh(self) -> Hashable:
        """Hand a graph the present settings, and return what it cannot follow without a new trace."""
        for place in self._published:
            self.settings(place)
        frozen = [param.requires_grad for group in self.param_groups for param in group["params"]]
        return self.generation(), *frozen

    def generation(self) -> object:
        """Another object whenever a tensor of the state has been added, dropped or replaced."""
        tensors = list(itertools.chain.from_iterable(map(dict.values, self.state.values())))
        if (ids := list(map(id, tensors))) != self._seen[1]:
            self._seen, self._generation = (tensors, ids), object()
        return self._generation
