"""Multilayer perceptrons, alone and stacked."""

import copy
import itertools
from collections.abc import Callable, Iterable, Sequence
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
    """A multilayer perceptron: linear layers with an activation function between them.

    Args:
        sizes: The widths of the layers, from the input to the output.
        activation: The activation function: `relu`, `tanh`, `elu` or `silu`.
        output_gain: Initialise the weights orthogonally, with this gain in the last layer and √2 in the
            others. Default: torch's own initialisation.
        layer_norm: Put a LayerNorm before each activation.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        activation: str,
        output_gain: float | None = None,
        layer_norm: bool = False,
    ) -> None:
        super().__init__()
        self.activation = ACTIVATIONS[activation]
        layers = [nn.Linear(*pair) for pair in itertools.pairwise(sizes)]
        self.layers = nn.ModuleList(layers)
        self.norms = nn.ModuleList(map(nn.LayerNorm, sizes[1:-1])) if layer_norm else None
        if output_gain is not None:
            for layer in layers:
                nn.init.orthogonal_(layer.weight, output_gain if layer is layers[-1] else 2**0.5)
                nn.init.zeros_(layer.bias)

    def forward(self, x: Tensor) -> Tensor:
        layers: list[Any] = list(self.layers)
        for place, layer in enumerate(layers[:-1]):
            x = F.linear(x, layer.weight, layer.bias)
            x = self.activation(x if self.norms is None else self.norms[place](x))
        return in_float32(F.linear, x, layers[-1].weight, layers[-1].bias)


def in_float32(layer: Callable[..., Tensor], x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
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
        count: The number of critics.
        inputs: The number of features plus the size of the action.
        hidden: The widths of the hidden layers.
        activation: The activation function: `relu`, `tanh`, `elu` or `silu`.
        outputs: Give so many numbers along a last axis, such as quantiles, in place of one value.
        layer_norm: Put a LayerNorm before each activation.
        dropout: The share of each hidden layer's outputs that is dropped, in every pass and every mode.
    """

    def __init__(
        self,
        count: int,
        inputs: int,
        hidden: Sequence[int],
        activation: str,
        *,
        outputs: int | None = None,
        layer_norm: bool = False,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.count, self.outputs, self.layer_norm, self.dropout = count, outputs, layer_norm, dropout
        self.activation = ACTIVATIONS[activation]
        self.weights, self.biases = nn.ParameterList(), nn.ParameterList()
        for fan_in, fan_out in itertools.pairwise([inputs, *hidden, outputs or 1]):
            bound = fan_in**-0.5  # nn.Linear's.
            self.weights.append(torch.empty(count, fan_in, fan_out).uniform_(-bound, bound))
            self.biases.append(torch.empty(count, 1, fan_out).uniform_(-bound, bound))
        if layer_norm:
            self.gains = nn.ParameterList(torch.ones(count, 1, width) for width in hidden)
            self.shifts = nn.ParameterList(torch.zeros(count, 1, width) for width in hidden)

    def forward(self, features: Tensor, action: Tensor, only: int | Tensor | None = None) -> Tensor:
        """Return the values as [critic, batch].

        Args:
            features: The observations' features, as [batch, features].
            action: The actions, as [batch, size].
            only: Use only this many of the first critics, or those at a tensor of indices. Default: all
                critics.
        """

        def chosen(params: Iterable[Tensor]) -> list[Tensor]:
            if isinstance(only, Tensor):
                return [param.index_select(0, only) for param in params]
            return [param[:only] for param in params] if only else list(params)

        *layers, last = zip(chosen(self.weights), chosen(self.biases), strict=True)
        norms = list(zip(chosen(self.gains), chosen(self.shifts), strict=True)) if self.layer_norm else []
        x = torch.cat([features, action], -1).expand(len(last[0]), -1, -1)
        for place, layer in enumerate(layers):
            x = _batched_linear(x, *layer)
            if self.dropout:
                x = x * (torch.rand(x.shape, device=x.device) >= self.dropout) / (1 - self.dropout)
            if norms:
                gain, shift = norms[place]
                x = torch.addcmul(shift, F.layer_norm(x, x.shape[-1:]), gain)
            x = self.activation(x)
        x = in_float32(_batched_linear, x, *last)
        return x.squeeze(-1) if self.outputs is None else x


def frozen_copy(module: M) -> M:
    """Return a target network: a copy in eval mode that gets no gradients.

    Args:
        module: The network to copy.
    """
    return copy.deepcopy(module).requires_grad_(False).eval()


@torch.no_grad()
def follow(target: nn.Module, source: nn.Module, tau: float) -> None:
    """Update a target network by Polyak averaging, θ′ ← θ′ + τ (θ − θ′). Buffers are copied.

    Args:
        target: The target network, with the parameters θ′.
        source: The trained network, with the parameters θ.
        tau: The fraction τ of the way that the target moves.
    """
    params: list[Tensor] = list(target.parameters())
    if params:
        lerp_each(params, list(source.parameters()), tau)
    for mine, theirs in zip(target.buffers(), source.buffers(), strict=True):
        mine.copy_(theirs)
