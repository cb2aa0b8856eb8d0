"""A policy as a function of named arrays, the only form that every runtime can hold."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lightning_rl.core.policy import Policy
from lightning_rl.errors import ConfigError
from lightning_rl.policies.random import RandomPolicy
from lightning_rl.spaces import MASK, Leaf

EPISODE_START = "episode_start"


class Port(NamedTuple):
    """One input or output. `shape` leaves out the batch; `path` indexes a nested observation or action."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    path: tuple[str | int, ...] | None = None

    def describe(self) -> dict[str, Any]:
        path = {"path": [key if type(key) is int else str(key) for key in self.path]} if self.path else {}
        return {"name": self.name, "shape": ["batch", *self.shape], "dtype": self.dtype.name} | path


def _torch_dtype(dtype: np.dtype) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype)).dtype


def _widened(tensor: Tensor) -> Tensor:
    """ONNX Runtime cannot choose between tensors of these types, as stacking frames does."""
    return tensor.int() if tensor.dtype in (torch.int8, torch.bool) else tensor


class PolicyGraph(nn.Module):
    """(observation…, mask, state…, episode_start) → (action…, next state…), acting deterministically.

    Whatever a policy doesn't need is left out, so the simplest maps one array to one array.
    """

    mask_sources: Tensor

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        if isinstance(policy, RandomPolicy):
            raise ConfigError(
                "This run's policy acts at random, and only deterministic actions are exported."
            )
        self.policy, spaces = policy, policy.needed_spaces
        self._taken = {MASK, EPISODE_START, *(leaf.name for leaf in spaces.mask_leaves)}
        self.observations = [self._leaf_port("observation", leaf) for leaf in spaces.inputs]
        self.actions = [self._leaf_port("action", leaf) for leaf in spaces.action.leaves]
        self.masks = []
        if spaces.masked:
            own = [Port(x.name, x.shape, x.dtype, x.path) for x in spaces.mask_leaves]
            self.masks = own or [Port(MASK, *spaces.fields[MASK])]
            # A part with no mask reads a flag that is always set, after the others.
            sources = spaces.mask_sources % (sum(math.prod(port.shape) for port in self.masks) + 1)
            self.register_buffer("mask_sources", torch.from_numpy(sources))
        self._initial = policy.initial_state(1)
        #: The policy's own names of the state that callers must carry.
        self.carried = self._changing_state()
        self.states = [
            Port(f"state_{name}", tuple(self._initial[name].shape[1:]), self._initial[name].numpy().dtype)
            for name in self.carried
        ]
        starts = [Port(EPISODE_START, (), np.dtype(bool))] if self.states else []
        self.inputs = [*self.observations, *self.masks, *self.states, *starts]
        self.outputs = [*self.actions, *(port._replace(name=f"next_{port.name}") for port in self.states)]
        self.eval()

    def _leaf_port(self, root: str, leaf: Leaf) -> Port:
        name = f"{root}_{leaf.name}" if leaf.path else root
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return Port(name, leaf.shape, leaf.dtype, leaf.path)

    @torch.no_grad()
    def _changing_state(self) -> list[str]:
        """Exploration noise is state too, but a deterministic step hands it back untouched."""
        fields = self.policy.needed_spaces.fields
        obs = {name: torch.from_numpy(np.ones((1, *shape), dtype)) for name, (shape, dtype) in fields.items()}
        _, after = self.policy(obs, dict(self._initial), torch.ones(1, dtype=torch.bool), True)
        return [name for name, before in self._initial.items() if after[name] is not before]

    def describe(self) -> dict[str, Any]:
        return {
            "inputs": [port.describe() for port in self.inputs],
            "outputs": [port.describe() for port in self.outputs],
        }

    def zeros(self, batch: int) -> list[np.ndarray]:
        return [np.zeros((batch, *port.shape), port.dtype) for port in self.inputs]

    def forward(self, *arrays: Tensor) -> Tensor | Sequence[Tensor]:
        given, batch, spaces = iter(arrays), arrays[0].shape[0], self.policy.needed_spaces
        obs = {x.name: _widened(next(given).to(_torch_dtype(x.stored_dtype))) for x in spaces.inputs}
        if self.masks:
            flags = [next(given).bool().reshape(batch, -1) for _ in self.masks]
            flags.append(torch.ones(batch, 1, dtype=torch.bool))
            obs[MASK] = torch.cat(flags, 1).index_select(1, self.mask_sources)
        state = {
            name: _widened(next(given)) if name in self.carried else part.expand(batch, *part.shape[1:])
            for name, part in self._initial.items()
        }
        first = next(given) if self.states else torch.ones(batch, dtype=torch.bool)
        actions, state = self.policy(obs, state, first, True)
        results = (*actions, *(state[name].to(self._initial[name].dtype) for name in self.carried))
        return results[0] if len(results) == 1 else results
