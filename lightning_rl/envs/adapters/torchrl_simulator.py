"""A TorchRL environment that is itself a batch, with its tensors left on its device."""

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase

from lightning_rl.envs.adapters.tensors import TensorBatch
from lightning_rl.envs.adapters.torchrl_scores import SCORE_KEYS, base_env
from lightning_rl.envs.adapters.torchrl_specs import encode_action, observation_keys, torchrl_spaces
from lightning_rl.envs.batch import Restored, Step
from lightning_rl.envs.making import release
from lightning_rl.envs.simulator_state import pack_state, unpack_state
from lightning_rl.envs.source import EnvSource


class TorchRLSimulator(TensorBatch):
    def __init__(self, env: EnvBase, source: EnvSource, unread_mask: str | None) -> None:
        spaces = torchrl_spaces(env, source)
        super().__init__(env, source, spaces, torch.zeros(env.batch_size, device=env.device))
        self.unread_mask, self._keys = unread_mask, observation_keys(env)
        self._action_spec = env.full_action_spec[env.action_key]

    def _find_keeper(self) -> Any:
        """Every one has a module's `state_dict`, which says nothing of the simulation."""
        base = base_env(self.env)
        return None if type(base).state_dict.__module__.startswith(("torch.", "torchrl.")) else base

    def _observation(self, data: TensorDictBase) -> Any:
        return data[self._keys[0]] if len(self._keys) == 1 else data

    def _begin(self, seed: int) -> Any:
        self.env.set_seed(seed)
        self._now = self.env.reset()
        return self._observation(self._now)

    def _advance(self, action: Tensor) -> Step[Tensor]:
        self._now.set(self.env.action_key, encode_action(action, self._action_spec))
        # Not `step_and_maybe_reset`, whose reset may overwrite the buffers that the step returned.
        after = (stepped := self.env.step(self._now))["next"]
        terminated, done = (self._column(after[key], key, torch.bool) for key in ("terminated", "done"))
        reward = self._column(after[self.env.reward_key], "reward", torch.float64)
        next_obs, tree = self._read(self._observation(after)), after.exclude(*SCORE_KEYS).to_dict()
        logs = self._logs(tree | tree.pop("info", {}))
        logs |= {
            name: self._column(after[key], key, torch.float64)
            for key, name in SCORE_KEYS.items()
            if key in after
        }
        reports = self._reports(tree.get("log"))
        self._now = self.env.maybe_reset(self.env.step_mdp(stepped))
        obs = self._read(self._observation(self._now))
        return Step(
            next_obs, reward, terminated, done & ~terminated, self._all, obs, done, logs, {}, None, reports
        )

    def state_dict(self) -> dict[str, Any]:
        """A transform such as `StepCounter` keeps its state in the TensorDict."""
        return super().state_dict() | ({} if self._keeper is None else {"now": pack_state(self._now)})

    def load_state_dict(self, state: dict[str, Any]) -> Restored:
        if not (restored := super().load_state_dict(state)).lost:
            self._now = unpack_state(state["now"], self.device)
        return restored

    def close(self) -> None:
        release(base_env(self.env))
        self.env.close(raise_if_closed=False)
