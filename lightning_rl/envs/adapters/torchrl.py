"""A batch of TorchRL environments as an `EnvBatch`."""

from collections.abc import Sequence
from functools import partial

import gymnasium as gym
import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import ActionMask, EnvBase, GymWrapper, ParallelEnv, SerialEnv

from lightning_rl.envs.adapters.torchrl_infos import listening, reports_of
from lightning_rl.envs.adapters.torchrl_scores import (
    SCORE_KEYS,
    base_env,
    gymnasium_within,
    keeping_score,
    remarks_on_torchrl,
    transforms_of,
)
from lightning_rl.envs.adapters.torchrl_simulator import TorchRLSimulator
from lightning_rl.envs.adapters.torchrl_specs import encode_action, observation_keys, torchrl_spaces
from lightning_rl.envs.adapters.vectors import vector_mask_method
from lightning_rl.envs.adapters.workers import seeded
from lightning_rl.envs.batch import EnvBatch, Step
from lightning_rl.envs.making import first_use, returned_twice
from lightning_rl.envs.reading import (
    FAULTS,
    check_all,
    check_masks,
    check_values,
    fault_from,
    mask_method,
    read_observation,
)
from lightning_rl.envs.source import EnvSource
from lightning_rl.errors import notice_once
from lightning_rl.functional.tensors import Observation
from lightning_rl.spaces import MASK


class TorchRLBatch(EnvBatch):
    not_restorable = "a TorchRL environment cannot replay an episode"

    def __init__(self, env: EnvBase, source: EnvSource, unread_mask: str | None, heard: bool) -> None:
        self.env, self.unread_mask = env, unread_mask
        self._reports = partial(reports_of, env, patterns=tuple(source.info_keys), heard=heard)
        self.spaces, self.num_envs = torchrl_spaces(env, source), env.batch_size[0]
        self._keys, self._action_spec = observation_keys(env), env.full_action_spec[env.action_key]

    @torch.no_grad()
    def reset(self, seed: int) -> Observation:
        try:
            self._seed = seed
            self.env.set_seed(seed)
            self._now = self.env.reset()
            return self._read(self._now, acting=True)
        except FAULTS as error:
            raise fault_from(error) from error

    def step(self, action: Sequence[Tensor]) -> Step[Tensor]:
        try:
            self._now.set(self.env.action_key, encode_action(action[0], self._action_spec))
            stepped, self._now = self.env.step_and_maybe_reset(self._now)
        except FAULTS as error:
            raise fault_from(error) from error
        after = stepped["next"]

        def column(key: str) -> Tensor:
            return after[key].reshape(self.num_envs).to(self.device, copy=True)

        reward, terminated, done = column(self.env.reward_key), column("terminated"), column("done")
        check_all(reward.isfinite().numpy(), reward.numpy(), "reward")
        next_obs, obs = self._read(after, acting=False), self._read(self._now, acting=True)
        reported, reasons = self._reports(after)
        logs = {name: torch.from_numpy(values) for name, values in reported.items()}
        logs |= {name: column(key) for key, name in SCORE_KEYS.items() if key in after}
        return Step(
            next_obs, reward, terminated, done & ~terminated, torch.ones_like(done), obs, done, logs, reasons
        )

    def _read(self, data: TensorDictBase, acting: bool) -> Observation:
        parts = data.select(*self._keys).cpu().numpy()
        observation = parts[self._keys[0]] if len(self._keys) == 1 else parts
        arrays = read_observation(self.spaces, observation, batch=(self.num_envs,))
        check_values(self.spaces, arrays)
        if self.spaces.masked:
            check_masks(self.spaces, arrays[MASK], np.full(self.num_envs, acting))
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    def close(self) -> None:
        self.env.close(raise_if_closed=False)  # It counts as closed until its first reset.


def open_torchrl(env: EnvBase, source: EnvSource, num_envs: int) -> EnvBatch:
    """`env` if it is a batch; else `num_envs` more like it."""
    layers = [env] if (held := _one_copy(env)) is None else [env, held]
    for layer in layers:
        for remark in remarks_on_torchrl(layer, source.raw_returns, in_batch=layer is held):
            notice_once(remark)
    unread = next(filter(None, map(_unread_mask, layers)), None)
    heard = isinstance(base_env(layers[-1]), GymWrapper)
    if env.batch_size:
        if not first_use(base_env(env)) and not base_env(env).is_closed:
            raise returned_twice()
        if held is None and not (heard and (env.device is None or env.device.type == "cpu")):
            return TorchRLSimulator(keeping_score(env, source.raw_returns), source, unread)
        if heard := heard and (held is None or base_env(env).is_closed):
            listening(env, tuple(source.info_keys))
        elif source.info_keys and held is not None and not base_env(env).is_closed:
            notice_once("This TorchRL batch has been started already, so its copies' `info` cannot be read.")
        return TorchRLBatch(keeping_score(env, source.raw_returns), source, unread, heard)
    env.close(raise_if_closed=False)
    if source.vectorization == "subprocess":
        batch = ParallelEnv(num_envs, seeded([partial(_copy, source)] * num_envs))
    else:
        batch = SerialEnv(num_envs, partial(_copy, source, base_env(env) if num_envs > 1 else None))
    batch.start()  # Until then it counts as closed, and closing it raises.
    return TorchRLBatch(batch, source, unread, heard)


def _copy(source: EnvSource, first: EnvBase | None = None) -> EnvBase:
    if base_env(env := source.make()) is first:
        raise returned_twice()
    return keeping_score(listening(env, tuple(source.info_keys)), source.raw_returns)


def _one_copy(env: EnvBase) -> EnvBase | None:
    """One more of what a batch holds, since it tells nothing of its own copies."""
    if not isinstance(base := base_env(env), SerialEnv | ParallelEnv):
        return None
    return base.create_env_fn[0](**base.create_env_kwargs[0])


def _unread_mask(env: EnvBase) -> str | None:
    for transform in transforms_of(env):
        if isinstance(transform, ActionMask):
            return f"Its action mask is under {transform.in_keys[1]!r}. Name it {MASK!r}"
    if (inner := gymnasium_within(env)) is not None:
        method = mask_method(inner) if isinstance(inner, gym.Env) else vector_mask_method(inner)
        if method or MASK in inner.reset(seed=0)[1]:
            return "TorchRL's wrapper drops its action mask. Pass the Gymnasium environment itself"
    return None
