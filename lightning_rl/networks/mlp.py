"""Multilayer perceptrons, alone and stacked."""

import copy
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_rl.backend.kernels import lerp_each

Activation = Literal["relu", "tanh", "elu", "silu"]
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu,
    "tanh": torch.tanh,
    "elu": F.elu_,  # In place, so that its gradient comes from its result, with no second exp.
    "silu": F.silu,
}
M = TypeVar("M", bound=nn.Module)


class MLP(nn.Module):
    """Linear layers with an activation between them.

    Args:
        sizes: The widths, from the input's to the output's.
        activation: relu, tanh, elu or silu.
        output_gain: Initialise orthogonally, with this gain in the last layer.
    """

    def __init__(self, sizes: Sequence[int], activation: str, output_gain: float | None = None) -> None:
        super().__init__()
        self.activation = ACTIVATIONS[activation]
        layers = [nn.Linear(*pair) for pair in itertools.pairwise(sizes)]
        self.layers = nn.ModuleList(layers)
        if output_gain is not None:
            for layer in layers:
                nn.init.orthogonal_(layer.weight, output_gain if layer is layers[-1] else 2**0.5)
                nn.init.zeros_(layer.bias)

    def forward(self, x: Tensor) -> Tensor:
        layers: list[Any] = list(self.layers)
        for layer in layers[:-1]:
            x = self.activation(F.linear(x, layer.weight, layer.bias))
        return _in_float32(F.linear, x, layers[-1].weight, layers[-1].bias)


def _in_float32(layer: Callable[..., Tensor], x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """For output layers: in bf16, values near 700 are 4 apart, which would erase TD errors."""
    if not torch.is_autocast_enabled(x.device.type):
        return layer(x, weight, bias)
    with torch.autocast(x.device.type, enabled=False):
        return layer(x.float(), weight, bias)


def _batched_linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return torch.baddbmm(bias, x, weight)


class Critics(nn.Module):
    """Several Q(s, a) networks with stacked weights, so that each layer is one batched product.

    Args:
        count: How many.
        inputs: The width of the features and the action together.
        hidden: Layer widths.
        activation: As for `MLP`.
    """

    def __init__(self, count: int, inputs: int, hidden: Sequence[int], activation: str) -> None:
        super().__init__()
        self.count = count
        self.activation = ACTIVATIONS[activation]
        self.weights, self.biases = nn.ParameterList(), nn.ParameterList()
        for fan_in, fan_out in itertools.pairwise([inputs, *hidden, 1]):
            bound = fan_in**-0.5  # nn.Linear's.
            self.weights.append(torch.empty(count, fan_in, fan_out).uniform_(-bound, bound))
            self.biases.append(torch.empty(count, 1, fan_out).uniform_(-bound, bound))

    def forward(self, features: Tensor, action: Tensor, only: int | None = None) -> Tensor:
        """Values as [critic, batch], from all critics or from the first `only`."""
        x = torch.cat([features, action], -1).expand(only or self.count, -1, -1)
        layers = list(zip(self.weights, self.biases, strict=True))
        if only:
            layers = [(weight[:only], bias[:only]) for weight, bias in layers]
        for weight, bias in layers[:-1]:
            x = self.activation(_batched_linear(x, weight, bias))
        return _in_float32(_batched_linear, x, *layers[-1]).squeeze(-1)


def frozen_copy(module: M) -> M:
    """A target network: a copy in eval mode that gets no gradients."""
    return copy.deepcopy(module).requires_grad_(False).eval()


@torch.no_grad()
def follow(target: nn.Module, source: nn.Module, tau: float) -> None:
    """Polyak averaging: θ′ ← θ′ + τ (θ − θ′). Buffers, such as a batch norm's, are copied."""
    params: list[Tensor] = list(target.parameters())
    if params:
        lerp_each(params, list(source.parameters()), tau)
    for mine, theirs in zip(target.buffers(), source.buffers(), strict=True):
        mine.copy_(theirs)
