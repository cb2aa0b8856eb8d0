"""A TorchRL environment's own rewards, kept beside the transformed ones."""

from typing import Any

import gymnasium as gym
import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.data import Composite, Unbounded
from torchrl.envs import (
    Compose,
    EnvBase,
    FrameSkipTransform,
    GymWrapper,
    Transform,
    TransformedEnv,
)

from lightning_rl.backend.torchrl_internals import StepTransform, wrapped_env
from lightning_rl.envs.adapters.vectors import copies_within, remarks_within
from lightning_rl.envs.adapters.workers import in_each
from lightning_rl.envs.remarks import unsaved_statistics
from lightning_rl.envs.scores import INNERMOST, SCORE, ScoreKeeper, may_change_rewards, wrappers_of
from lightning_rl.errors import notice_once

#: The observation keys that carry these, as TensorDict allows them.
SCORE_KEYS = {"lightning_rl_score": SCORE, "lightning_rl_innermost": INNERMOST}
OUT_OF_REACH = (
    "A transform or wrapper may change this environment's rewards, and the logged returns count the changed "
    "ones. For the environment's own, make it a transform that comes last: outside any batch, and after "
    "any frame skip."
)


class KeepScore(StepTransform):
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

    def after_step(self, next_tensordict: TensorDictBase) -> TensorDictBase:
        reward = next_tensordict.get(self.parent.reward_key)
        return self._write(next_tensordict, reward.reshape(*next_tensordict.shape, 1))

    def after_reset(self, tensordict_reset: TensorDictBase) -> TensorDictBase:
        zeros = torch.zeros(*tensordict_reset.shape, 1, device=tensordict_reset.device)
        return self._write(tensordict_reset, zeros)

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        for key in SCORE_KEYS:
            observation_spec[key] = Unbounded((*observation_spec.shape, 1), device=observation_spec.device)
        return observation_spec


def base_env(env: EnvBase) -> EnvBase:
    return base_env(env.base_env) if isinstance(env, TransformedEnv) else env


def transforms_of(env: EnvBase) -> list[Transform]:
    """Innermost first."""

    def listed(transform: Transform) -> list[Transform]:
        return (
            [x for part in transform for x in listed(part)] if isinstance(transform, Compose) else [transform]
        )

    return [*transforms_of(env.base_env), *listed(env.transform)] if isinstance(env, TransformedEnv) else []


def gymnasium_within(env: EnvBase) -> Any:
    """The single or vector environment inside a `GymWrapper`."""
    inner = wrapped_env(base) if isinstance(base := base_env(env), GymWrapper) else None
    return inner if isinstance(inner, gym.Env | gym.vector.VectorEnv) else None


def _changes_rewards(transform: Transform, env: EnvBase) -> bool:
    foreign = not type(transform).__module__.startswith(("torchrl.", "lightning_rl."))
    return foreign or env.reward_key in (transform.out_keys or ())


def _score_place(env: EnvBase) -> int | None:
    """Where in the outermost list of transforms the reward is still the environment's own, if anywhere."""
    every = transforms_of(env)
    # A frame skip steps what is before it several times, and sums only the reward.
    place = max((at for at, x in enumerate(every, 1) if isinstance(x, FrameSkipTransform)), default=0)
    inner = len(transforms_of(env.base_env)) if isinstance(env, TransformedEnv) else 0
    if any(_changes_rewards(transform, env) for transform in every[: max(place, inner)]):
        return None
    return max(place - inner, 0)


def keeping_score(env: EnvBase, raw_returns: bool | None) -> EnvBase:
    if raw_returns is False:
        return env
    if len(env.reward_keys) != 1 or base_env(env).reward_spec.shape.numel() != env.batch_size.numel():
        return env  # It takes a transform to make one number of the reward.
    keeper = ScoreKeeper(inner, raw_returns) if isinstance(inner := gymnasium_within(env), gym.Env) else None
    every, place = transforms_of(env), _score_place(env)
    wanted = keeper or any(_changes_rewards(transform, env) for transform in every)
    if not wanted or place is None or any(isinstance(transform, KeepScore) for transform in every):
        return env
    if not isinstance(env, TransformedEnv):
        return TransformedEnv(env, KeepScore(keeper))
    env.insert_transform(place, KeepScore(keeper))
    if not SCORE_KEYS.keys() <= set(env.observation_spec.keys()):  # A later transform selects other keys.
        notice_once(OUT_OF_REACH)
    return env


def remarks_on_torchrl(env: EnvBase, raw_returns: bool | None, in_batch: bool) -> list[str]:
    inner, every = gymnasium_within(env), transforms_of(env)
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
