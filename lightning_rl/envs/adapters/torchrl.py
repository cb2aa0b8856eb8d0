"""TorchRL's own environments, run by its stock rollout."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces as gym_spaces
from tensordict import TensorDictBase
from torch.nn.functional import one_hot
from torchrl import data as specs
from torchrl.collectors import Collector
from torchrl.envs import EnvBase, InitTracker, TransformedEnv

from lightning_rl.core.batches import Observation, Rollout, State, move
from lightning_rl.core.policy import Policy
from lightning_rl.data.actor import Actor
from lightning_rl.data.collect.collector import MAX_ROUND_STEPS, Host, RolloutCollector, stack_states
from lightning_rl.data.collect.episodes import EpisodeTracker
from lightning_rl.envs.adapters.gymnasium import EnvBatch
from lightning_rl.envs.adapters.torchrl_scores import SCORE_KEYS, UNREAD_MASK
from lightning_rl.envs.reading import (
    Arrays,
    check_all,
    check_masks,
    check_values,
    fault_from,
    find_spaces,
    read_observation,
)
from lightning_rl.envs.scores import take_scores
from lightning_rl.envs.seeding import derive_seed
from lightning_rl.errors import ConfigError, TrainingError
from lightning_rl.spaces import MASK, Spaces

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


def _encoded(action: torch.Tensor, spec: Any) -> torch.Tensor:
    """An action of `_space(spec)` as `spec` holds it."""
    if isinstance(spec, specs.MultiOneHot):
        action = torch.cat(list(map(one_hot, action.unbind(-1), _counts(spec))), -1)
    elif isinstance(spec, specs.OneHot):
        action = one_hot(action, spec.shape[-1])
    return action.to(spec.device, spec.dtype).reshape(spec.shape)


def _observation_keys(env: EnvBase) -> list[str]:
    keys = [key for key in env.observation_spec.keys() if key not in SCORE_KEYS]  # noqa: SIM118
    return [key for key in keys if key not in BOOKKEEPING] or keys


def torchrl_spaces(env: EnvBase, use_masks: bool, like: Spaces | None) -> Spaces:
    """The Gymnasium spaces of one copy. A lone observation key is unwrapped."""
    if len(env.batch_size) != 1 or len(env.action_keys) != 1 or len(env.reward_keys) != 1:
        raise ConfigError(
            "A TorchRL environment must have at most one batch axis, one action and one reward."
        )
    parts = {key: _space(env.observation_spec[key][0], False) for key in _observation_keys(env)}
    observation = next(iter(parts.values())) if len(parts) == 1 else gym_spaces.Dict(parts)
    action = _space(env.full_action_spec[env.action_key][0], True)
    return find_spaces(observation, action, False, use_masks, like)


class StockCollector(RolloutCollector):
    """Gives a TorchRL environment's experience in the same form as a Gymnasium one's."""

    def _adapt(self, env: EnvBase) -> tuple[EnvBase, Any]:
        if self.agent.spaces.expects_no_mask and (reason := vars(env).get(UNREAD_MASK)):
            raise ConfigError(
                f"This environment's mask would be ignored. {reason}, or pass --data.action_masks false."
            )
        self._keys = _observation_keys(env)
        self._deterministic, self._random_steps = False, 0
        self._states: list[State] = []
        self._action_spec = env.full_action_spec[env.action_key]
        if "is_init" not in env.full_done_spec and "is_init" not in env.observation_spec:
            env = TransformedEnv(env, InitTracker(), auto_unwrap=False)
        self.state = self.agent.initial_state(env.batch_size[0])
        return env, self._act

    _maybe_make_final_rollout = Collector._maybe_make_final_rollout

    def begin(self, seed: int | None) -> None:
        if seed is not None:
            self._seed = seed
            self.env.set_seed(seed)
            self.reset()
        self.tracker = EpisodeTracker(self.n_env)
        self.state = self.agent.initial_state(self.n_env)

    def _read(self, data: TensorDictBase) -> Arrays:
        parts = data.select(*self._keys).cpu().numpy()
        observation = parts[self._keys[0]] if len(self._keys) == 1 else parts
        return read_observation(self.agent.spaces, observation, batch=tuple(data.batch_size))

    def _tensors(self, data: TensorDictBase) -> Observation:
        return {name: torch.from_numpy(array) for name, array in self._read(data).items()}

    def _act(self, data: TensorDictBase) -> TensorDictBase:
        obs, first, spec = self._read(data), data["is_init"].reshape(-1).cpu().numpy(), self._action_spec
        self.steps_taken += len(first)
        check_values(self.agent.spaces, obs)
        if self.agent.spaces.masked:
            check_masks(self.agent.spaces, obs[MASK], np.ones(len(first), bool))
        flat, (leaf,), self.state = self.actor(
            obs, self.state, first, self._deterministic, self._random_steps > 0
        )
        self._random_steps -= 1
        self._states.append(self._recorded())
        data.set(self.env.action_key, _encoded(torch.from_numpy(leaf), spec))
        return data.set("flat_action", torch.from_numpy(flat).to(spec.device))

    def rollout(self) -> TensorDictBase:
        return Collector.rollout(self)

    @torch.no_grad()
    def collect(
        self, steps: int = 0, episodes: int = 0, random_steps: int = 0, deterministic: bool = False
    ) -> Rollout:
        self._deterministic, self._random_steps, self.steps_taken = deterministic, random_steps, 0
        self.frames_per_batch, state = steps or 1, move(self.state, torch.device("cpu"))
        self._states = []
        try:
            chunks = [self.rollout().clone()]
            while episodes and self.steps_taken < MAX_ROUND_STEPS:
                episodes -= min(episodes, int(chunks[-1]["next", "done"].sum()))
                if episodes:
                    chunks.append(self.rollout().clone())
        except TrainingError:
            raise
        except Exception as error:
            raise fault_from(error) from error
        data: Any = TensorDictBase.cat(chunks, 1).cpu().contiguous()
        after = data["next"]
        reward = after[self.env.reward_key].reshape(data.shape).numpy()
        check_all(np.isfinite(reward), reward, "reward")
        check_values(self.agent.spaces, self._read(after))
        data, after = data.transpose(0, 1), after.transpose(0, 1)
        terminated = after["terminated"].reshape(data.shape)
        truncated = after["done"].reshape(data.shape) & ~terminated
        valid = torch.ones_like(terminated)
        heard = {
            name: after[key].reshape(data.shape).numpy() for key, name in SCORE_KEYS.items() if key in after
        }
        scores = take_scores(reward.T, valid.numpy(), heard)
        return Rollout(
            obs=self._tensors(data),
            action=data["flat_action"].contiguous(),
            reward=torch.from_numpy(reward.T.astype(np.float32, order="C")),
            next_obs=self._tensors(after),
            terminated=terminated,
            truncated=truncated,
            first=data["is_init"].reshape(data.shape),
            valid=valid,
            state=state,
            episodes=self.tracker.add(scores, terminated.numpy(), truncated.numpy(), valid.numpy(), {}, {}),
            recorded=stack_states(self._states),
        )

    def _save_envs(self) -> dict[str, Any]:
        return {"seed": self._seed}

    def _load_envs(self, saved: dict[str, Any]) -> np.ndarray:
        self.begin(derive_seed(saved["seed"]))
        return np.ones(self.n_env, bool)


def spaces_of(envs: EnvBatch | EnvBase, use_masks: bool, like: Spaces | None = None) -> Spaces:
    return envs.spaces if isinstance(envs, EnvBatch) else torchrl_spaces(envs, use_masks, like)


def close_envs(envs: EnvBatch | EnvBase) -> None:
    if isinstance(envs, EnvBatch):
        envs.close()
    else:  # It counts as closed until its first reset.
        envs.close(raise_if_closed=False)


def open_collector(envs: EnvBatch | EnvBase, policy: Policy, compiled: bool = False) -> RolloutCollector:
    """The collector that suits these environments. Shutting it down closes them."""
    if isinstance(envs, EnvBatch):
        collector = RolloutCollector(Host(envs), policy, frames_per_batch=envs.num_envs)
    else:
        collector = StockCollector(envs, policy, frames_per_batch=envs.batch_size[0])
    collector.actor = Actor(policy, compiled)
    return collector
