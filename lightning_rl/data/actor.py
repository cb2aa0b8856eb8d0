"""Calling a policy from numpy, once per environment step."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_rl.backend.compilation import Compiled
from lightning_rl.core.batches import State
from lightning_rl.core.policy import Policy
from lightning_rl.envs.reading import Arrays, forbidden, has_options
from lightning_rl.errors import TrainingError
from lightning_rl.spaces import MASK


class Actor:
    """For a small network, dispatching each operation costs far more than computing it: compiling pays."""

    def __init__(self, policy: Policy, compiled: bool = False) -> None:
        self.policy = policy
        self._device = policy.device
        self._on_cpu = self._device.type == "cpu"
        self._leaves, self._continuous = len(policy.spaces.action.leaves), policy.spaces.continuous > 0
        self._state_names = list(policy.initial_state(1))
        # Waking other threads for one step's elementwise work would only slow it.
        self._usual: Callable[..., Any] = (
            Compiled(self._act, "acting", **{"cpp.threads": 1}) if compiled else self._act
        )

    def _act(self, deterministic: bool, random: bool, first: Tensor, *inputs: Tensor) -> list[Tensor]:
        names = self.policy.spaces.fields
        obs = dict(zip(names, inputs, strict=False))
        state = dict(zip(self._state_names, inputs[len(names) :], strict=True))
        flat, state = self.policy.act(obs, state, first, deterministic, random)
        return [flat, *self.policy.action_map(flat), *(state[name] for name in self._state_names)]

    def __call__(
        self, obs: Arrays, state: State, first: np.ndarray, deterministic: bool, random: bool
    ) -> tuple[np.ndarray, list[np.ndarray], State]:
        """The flat action, the environment's action by leaf, and the next state."""
        inputs = [torch.from_numpy(first), *map(torch.from_numpy, obs.values()), *state.values()]
        if not self._on_cpu:
            inputs = [part.to(self._device) for part in inputs]
        outputs = (self._act if random else self._usual)(deterministic, random, *inputs)
        actions = outputs[: 1 + self._leaves]
        flat, *leaves = map(Tensor.numpy, actions if self._on_cpu else map(Tensor.cpu, actions))
        if self._continuous and not np.isfinite(flat).all():
            raise TrainingError("the policy's action is not finite. Try a lower --model.lr")
        if self.policy.spaces.masked:
            self._check_choices(obs[MASK], flat)
        return flat, leaves, dict(zip(state, outputs[1 + self._leaves :], strict=True)) if state else state

    def _check_choices(self, mask: np.ndarray, flat: np.ndarray) -> None:
        """A user's own policy or function may not know of masks."""
        spaces = self.policy.spaces
        # After an episode's last step, a mask may allow nothing.
        if (wrong := forbidden(spaces, mask, flat)).any() and (wrong & has_options(spaces, mask)).any():
            raise TrainingError(
                "the policy chose an action that the mask forbids. Have it obey the mask, or pass "
                "--data.action_masks false"
            )
