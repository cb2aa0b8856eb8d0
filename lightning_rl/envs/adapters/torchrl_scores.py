"""Making a batch of a TorchRL environment, with its own rewards kept beside the transformed ones."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.data import Composite, Unbounded
from torchrl.envs import (
    ActionMask,
    Compose,
    EnvBase,
    FrameSkipTransform,
    GymWrapper,
    ParallelEnv,
    SerialEnv,
    Transform,
    TransformedEnv,
)

from lightning_rl.envs.adapters.vectors import copies_within, remarks_within, vector_mask_method
from lightning_rl.envs.adapters.workers import in_each, seeded
from lightning_rl.envs.making import returned_twice
from lightning_rl.envs.reading import mask_method
from lightning_rl.envs.remarks import unsaved_statistics
from lightning_rl.envs.scores import INNERMOST, SCORE, ScoreKeeper, may_change_rewards, wrappers_of
from lightning_rl.errors import notice_once
from lightning_rl.spaces import MASK

#: The observation keys that carry these, as TensorDict allows them.
SCORE_KEYS = {"lightning_rl_score": SCORE, "lightning_rl_innermost": INNERMOST}
#: The attribute of a batch that says which mask is out of our reach, if one is.
UNREAD_MASK = "lightning_rl_unread_mask"
OUT_OF_REACH = (
    "A transform or wrapper may change this environment's rewards, and the logged returns count the changed "
    "ones. For the environment's own, make it a transform that comes last: outside any batch, and after "
    "any frame skip."
)
_STEPPED: "weakref.WeakValueDictionary[int, EnvBase]" = weakref.WeakValueDictionary()


class KeepScore(Transform):
    """Copies the reward into the observation, where the transforms after it leave it alone."""

    def __init__(self, keeper: ScoreKeeper | None) -> None:
        super().__init__()
        self.keeper = keeper

    def _write(self, data: TensorDictBase, reward: torch.Tensor) -> TensorDictBase:
        # A Gymnasium environment inside may have reward wrappers of its own.
        heard = {SCORE: reward} | (self.keeper.take() if self.keeper else {})
        for key, name in SCORE_KEYS.items():
            value = torch.as_tensor(heard.get(name, np.nan), dtype=torch.float32, device=reward.device)
            data.set(
                key,
                value.expand(reward.shape).clone()
                if value.dim() == 0
                else value.reshape(reward.shape).clone(),
            )
        return data

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        reward = next_tensordict.get(self.parent.reward_key)
        return self._write(next_tensordict, reward.reshape(*next_tensordict.shape, 1))

    def _reset(self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase) -> TensorDictBase:
        zeros = torch.zeros(*tensordict_reset.shape, 1, device=tensordict_reset.device)
        return self._write(tensordict_reset, zeros)

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        for key in SCORE_KEYS:
            observation_spec[key] = Unbounded((*observation_spec.shape, 1), device=observation_spec.device)
        return observation_spec


def open_torchrl(
    env: EnvBase, make: Callable[[], EnvBase], num_envs: int, subprocess: bool, raw_returns: bool | None
) -> EnvBase:
    """`env` if it is a batch; else `num_envs` more from `make`."""
    layers = [env] if (held := _one_copy(env)) is None else [env, held]
    for layer in layers:
        for remark in _remarks(layer, raw_returns, in_batch=layer is held):
            notice_once(remark)
    unread = next(filter(None, map(_unread_mask, layers)), None)
    if env.batch_size:
        if _STEPPED.get(id(base := _base(env))) is not None and not base.is_closed:
            raise returned_twice()
        _STEPPED[id(base)] = base
        batch = _keeping_score(env, raw_returns)
    else:
        env.close(raise_if_closed=False)
        copy = functools.partial(_copy, make, raw_returns)
        if subprocess:
            batch = ParallelEnv(num_envs, seeded([copy] * num_envs))
        else:
            batch = SerialEnv(num_envs, functools.partial(copy, _base(env) if num_envs > 1 else None))
        batch.start()  # Until then it counts as closed, and closing it raises.
    vars(batch)[UNREAD_MASK] = unread
    return batch


def _copy(make: Callable[[], EnvBase], raw_returns: bool | None, first: EnvBase | None = None) -> EnvBase:
    if _base(env := make()) is first:
        raise returned_twice()
    return _keeping_score(env, raw_returns)


def _base(env: EnvBase) -> EnvBase:
    return _base(env.base_env) if isinstance(env, TransformedEnv) else env


def _transforms(env: EnvBase) -> list[Transform]:
    """Innermost first."""

    def listed(transform: Transform) -> list[Transform]:
        return (
            [x for part in transform for x in listed(part)] if isinstance(transform, Compose) else [transform]
        )

    return [*_transforms(env.base_env), *listed(env.transform)] if isinstance(env, TransformedEnv) else []


def _gymnasium_env(env: EnvBase) -> Any:
    """The single or vector environment inside a `GymWrapper`, which has no public way to its wrappers."""
    inner = base._env if isinstance(base := _base(env), GymWrapper) else None
    return inner if isinstance(inner, gym.Env | gym.vector.VectorEnv) else None


def _one_copy(env: EnvBase) -> EnvBase | None:
    """One more of what a batch holds, since it tells nothing of its own copies."""
    if not isinstance(base := _base(env), SerialEnv | ParallelEnv):
        return None
    return base.create_env_fn[0](**base.create_env_kwargs[0])


def _changes_rewards(transform: Transform, env: EnvBase) -> bool:
    foreign = not type(transform).__module__.startswith(("torchrl.", "lightning_rl."))
    return foreign or env.reward_key in (transform.out_keys or ())


def _score_place(env: EnvBase) -> int | None:
    """Where in the outermost list of transforms the reward is still the environment's own, if anywhere."""
    every = _transforms(env)
    # A frame skip steps what is before it several times, and sums only the reward.
    place = max((at for at, x in enumerate(every, 1) if isinstance(x, FrameSkipTransform)), default=0)
    inner = len(_transforms(env.base_env)) if isinstance(env, TransformedEnv) else 0
    if any(_changes_rewards(transform, env) for transform in every[: max(place, inner)]):
        return None
    return max(place - inner, 0)


def _keeping_score(env: EnvBase, raw_returns: bool | None) -> EnvBase:
    if raw_returns is False:
        return env
    if len(env.reward_keys) != 1 or _base(env).reward_spec.shape.numel() != env.batch_size.numel():
        return env  # It takes a transform to make one number of the reward.
    keeper = ScoreKeeper(inner, raw_returns) if isinstance(inner := _gymnasium_env(env), gym.Env) else None
    every, place = _transforms(env), _score_place(env)
    wanted = keeper or any(_changes_rewards(transform, env) for transform in every)
    if not wanted or place is None or any(isinstance(transform, KeepScore) for transform in every):
        return env
    if not isinstance(env, TransformedEnv):
        return TransformedEnv(env, KeepScore(keeper))
    env.insert_transform(place, KeepScore(keeper))
    if not SCORE_KEYS.keys() <= set(env.observation_spec.keys()):  # A later transform selects other keys.
        notice_once(OUT_OF_REACH)
    return env


def _remarks(env: EnvBase, raw_returns: bool | None, in_batch: bool) -> list[str]:
    inner, every = _gymnasium_env(env), _transforms(env)
    remarks, hidden = [] if inner is None else remarks_within(inner), _score_place(env) is None
    if any("VecNorm" in type(transform).__name__ for transform in every):
        remarks.append(unsaved_statistics("VecNorm"))
    if in_batch:
        hidden = any(_changes_rewards(transform, env) for transform in every)
    if inner is not None and (in_batch or not isinstance(inner, gym.Env)):
        hidden = hidden or _wraps_rewards(inner)
    if isinstance(inner, gym.vector.VectorEnv) and (copies := copies_within(inner)) is not None:
        hidden = hidden or any(in_each(copies, _wraps_rewards))
    return remarks + [OUT_OF_REACH] * (hidden and raw_returns is not False)


def _wraps_rewards(env: Any) -> bool:
    return any(map(may_change_rewards, wrappers_of(env)))


def _unread_mask(env: EnvBase) -> str | None:
    for transform in _transforms(env):
        if isinstance(transform, ActionMask):
            return f"Its action mask is under {transform.in_keys[1]!r}. Name it {MASK!r}"
    if (inner := _gymnasium_env(env)) is not None:
        method = mask_method(inner) if isinstance(inner, gym.Env) else vector_mask_method(inner)
        if method or MASK in inner.reset(seed=0)[1]:
            return "TorchRL's wrapper drops its action mask. Pass the Gymnasium environment itself"
    return None
