"""TorchRL's specs as Gymnasium's spaces."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces as gym_spaces
from torch.nn.functional import one_hot
from torchrl import data as specs
from torchrl.envs import EnvBase

from lightning_rl.envs.adapters.torchrl_scores import SCORE_KEYS
from lightning_rl.envs.reading import find_spaces
from lightning_rl.envs.source import EnvSource
from lightning_rl.errors import ConfigError
from lightning_rl.spaces import Spaces

# What TorchRL's transforms keep among the observations for their own use.
BOOKKEEPING = ("step_count", "episode_reward", "is_init")


def _space(spec: Any, action: bool) -> gym_spaces.Space:
    if isinstance(spec, specs.Composite):
        return gym_spaces.Dict({key: _space(part, action) for key, part in spec.items()})
    shape = tuple(spec.shape)
    if isinstance(spec, specs.Binary) or (isinstance(spec, specs.OneHot) and not action):
        return gym_spaces.MultiBinary(shape or 1)
    if isinstance(spec, specs.MultiCategorical):
        return gym_spaces.MultiDiscrete(spec.nvec.cpu().numpy())
    if isinstance(spec, specs.Categorical):
        return gym_spaces.MultiDiscrete(np.full(shape, spec.n)) if shape else gym_spaces.Discrete(spec.n)
    if isinstance(spec, specs.MultiOneHot):
        return gym_spaces.MultiDiscrete(np.broadcast_to(_counts(spec), (*shape[:-1], len(spec.space))))
    if isinstance(spec, specs.OneHot):
        return _space(spec.to_categorical_spec(), action)
    if isinstance(spec, specs.Bounded):
        low, high = spec.space.low.cpu().numpy(), spec.space.high.cpu().numpy()
        return gym_spaces.Box(low, high, shape, low.dtype.type)
    if isinstance(spec, specs.Unbounded):
        return gym_spaces.Box(-np.inf, np.inf, shape)
    raise ConfigError(f"TorchRL's {type(spec).__name__} spec is not supported.")


def _counts(spec: specs.MultiOneHot) -> list[int]:
    return [int(part.n) for part in spec.space]


def encode_action(action: torch.Tensor, spec: Any) -> torch.Tensor:
    """An action of `_space(spec)` as `spec` holds it."""
    if isinstance(spec, specs.MultiOneHot):
        action = torch.cat(list(map(one_hot, action.unbind(-1), _counts(spec))), -1)
    elif isinstance(spec, specs.OneHot):
        action = one_hot(action, spec.shape[-1])
    return action.to(spec.device, spec.dtype).reshape(spec.shape)


def observation_keys(env: EnvBase) -> list[str]:
    keys = [key for key in env.observation_spec.keys() if key not in SCORE_KEYS]  # noqa: SIM118
    return [key for key in keys if key not in BOOKKEEPING] or keys


def torchrl_spaces(env: EnvBase, source: EnvSource) -> Spaces:
    """The Gymnasium spaces of one copy. A lone observation key is unwrapped."""
    if len(env.batch_size) != 1 or len(env.action_keys) != 1 or len(env.reward_keys) != 1:
        raise ConfigError(
            "A TorchRL environment must have at most one batch axis, one action and one reward."
        )
    parts = {key: _space(env.observation_spec[key][0], False) for key in observation_keys(env)}
    observation = next(iter(parts.values())) if len(parts) == 1 else gym_spaces.Dict(parts)
    action = _space(env.full_action_spec[env.action_key][0], True)
    return find_spaces(observation, source.bounded(action), False, source.action_masks, source.like)
