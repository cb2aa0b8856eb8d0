"""Batched simulators: rsl_rl's `VecEnv`, and Gymnasium's vector interface in tensors."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AutoresetMode
from lightning_utilities import apply_to_collection
from torch import Tensor

from lightning_rl.envs import making
from lightning_rl.envs.adapters.reset_modes import final_key, reset_mode
from lightning_rl.envs.adapters.tensors import TensorBatch, holder_of, innermost
from lightning_rl.envs.batch import Step
from lightning_rl.envs.reading import EnvironmentFault, find_spaces, split_observation
from lightning_rl.envs.source import EnvSource
from lightning_rl.errors import ConfigError, notice_once
from lightning_rl.functional.tensors import Observation, each, rows
from lightning_rl.spaces import Spaces

#: Bounds this wide are a simulator's way to say that it has none.
NOMINAL_BOUND = 100


def first_tensor(observation: Any) -> Tensor | None:
    """None if the observation is not made of tensors."""
    if isinstance(observation, Mapping | tuple):
        parts = observation.values() if isinstance(observation, Mapping) else observation
        return next((found for found in map(first_tensor, parts) if found is not None), None)
    return observation if isinstance(observation, Tensor) else None


def space_of(observation: Any) -> gym.Space:
    """Of one copy, for a simulator that declares none."""
    if isinstance(observation, Mapping):
        return gym.spaces.Dict({key: space_of(part) for key, part in observation.items()})
    if observation.dtype == torch.uint8:
        return gym.spaces.Box(0, 255, tuple(observation.shape[1:]), np.uint8)
    return gym.spaces.Box(-np.inf, np.inf, tuple(observation.shape[1:]))


class Simulator(TensorBatch):
    """What both families share: they reset a copy inside `step`, and may or may not show how it ended."""

    def __init__(
        self, env: Any, source: EnvSource, observed: Any, spaces: tuple[gym.Space, gym.Space]
    ) -> None:
        if (sample := first_tensor(observed)) is None:
            raise ConfigError(f"The observations of {source.name} must be tensors.")
        super().__init__(env, source, _agent_spaces(source, *spaces), sample)

    def _outcome(self, observation: Any, reward: Any, ended: Tensor, cut: Tensor, info: Any) -> Step[Tensor]:
        """Where both flags are set, the episode counts as terminated."""
        obs = next_obs = self._read(observation)
        done, logs, unseen = ended | cut, self._logs(info), None
        if key := final_key(info):
            final = self._read_final(info[key], obs)
            next_obs = each(lambda last, new: torch.where(rows(done, new), last, new), final, obs)
        else:
            unseen = done
        if isinstance(info.get("final_info"), Mapping):  # What stands beside it comes from the reset.
            last, nan = self._logs(info["final_info"]), torch.nan
            logs = {key: torch.where(done, last.get(key, nan), logs.get(key, nan)) for key in logs | last}
        reward = self._column(reward, "reward", torch.float32)
        return Step(next_obs, reward, ended, cut, self._all, obs, done, logs, {}, unseen, self._own_log(info))

    def _own_log(self, info: Mapping[Any, Any]) -> dict[str, Tensor | float]:
        return self._reports(info.get("log"))

    def _read_final(self, final: Any, obs: Observation) -> Observation:
        return self._read(final)


def _agent_spaces(source: EnvSource, observation: gym.Space, action: gym.Space) -> Spaces:
    spaces = find_spaces(observation, source.bounded(action), False, source.action_masks, source.like)
    boxes = (leaf for leaf in spaces.action.leaves if leaf.kind == "box")
    if source.action_bounds is None and any((x.bounded & (x.high >= NOMINAL_BOUND)).any() for x in boxes):
        notice_once(
            f"The agent spreads its actions over all of {action}. If those bounds only stand for none, give "
            "the range that matters, as in --data.action_bounds 1."
        )
    return spaces


class RslRlBatch(Simulator):
    """It has no spaces and need have no `reset`. Before version 3, the other groups came among the extras."""

    def __init__(self, env: Any, source: EnvSource) -> None:
        observed = self._observe(env)
        action = gym.spaces.Box(-np.inf, np.inf, (int(env.num_actions),))
        super().__init__(env, source, observed, (space_of(observed), action))
        self.resets = hasattr(env, "reset")

    @staticmethod
    def _groups(observation: Any, extras: Mapping[str, Any]) -> Any:
        if isinstance(observation, Tensor) and extras.get("observations"):
            return {"policy": observation, **extras["observations"]}
        return observation

    def _observe(self, env: Any) -> Any:
        observed = env.get_observations()
        return self._groups(*observed) if isinstance(observed, tuple) else observed

    def _begin(self, seed: int) -> Any:
        if callable(getattr(self.env, "seed", None)):
            self.env.seed(seed)
        if self.resets:
            self.env.reset()
        ages = getattr(self.env, "episode_length_buf", None)
        if ages is not None:
            self.midway = self._column(ages, "episode_length_buf", torch.bool)
        elif not self.resets:
            self.midway = ~self._first
        return self._observe(self.env)

    def _advance(self, action: Tensor) -> Step[Tensor]:
        if len(result := self.env.step(action)) != 4:
            raise EnvironmentFault("step() must return (observations, rewards, dones, extras)")
        observation, reward, dones, extras = result
        done = self._column(dones, "dones", torch.bool)
        cut = done & self._column(extras.get("time_outs", ~self._all), "time_outs", torch.bool)
        return self._outcome(self._groups(observation, extras), reward, done ^ cut, cut, extras)

    def _own_log(self, info: Mapping[Any, Any]) -> dict[str, Tensor | float]:
        return self._reports(info.get("episode")) | super()._own_log(info)


class TensorVector(Simulator):
    """Isaac Lab's and ManiSkill's form, in any autoreset mode."""

    def __init__(self, env: Any, source: EnvSource, observed: Any) -> None:
        declared = holder_of(env, "single_observation_space")
        action = holder_of(env, "single_action_space").single_action_space
        observation = space_of(observed) if declared is None else declared.single_observation_space
        super().__init__(env, source, observed, (observation, action))
        self.mode = reset_mode(env, source, action, self.num_envs, self._as_tensors)
        self.always_valid = self.mode != AutoresetMode.NEXT_STEP

    def _as_tensors(self, arrays: Any) -> Any:
        return apply_to_collection(arrays, np.ndarray, torch.as_tensor, device=self.device)

    def _begin(self, seed: int) -> Any:
        return self.env.reset(seed=seed)[0]

    def _advance(self, action: Any) -> Step[Tensor]:
        if len(result := self.env.step(action)) != 5:
            raise EnvironmentFault("step() must return (observation, reward, terminated, truncated, info)")
        observation, reward, terminated, truncated, info = result
        flags = (
            self._column(terminated, "terminated", torch.bool),
            self._column(truncated, "truncated", torch.bool),
        )
        step = self._outcome(observation, reward, *flags, info)
        if self.mode == AutoresetMode.SAME_STEP:
            return step
        step, done = step._replace(unseen=None), step.first
        if self.mode == AutoresetMode.NEXT_STEP:  # A copy that ended last time spent this step on its reset.
            spent, self._resetting = self._resetting, done
            return step._replace(truncated=step.truncated | spent, valid=~spent, first=spent)
        if not done.any():  # The one read-back, since such a simulator resets only when it is asked to.
            return step
        fresh = self._read(self._reset_only(done))
        return step._replace(
            obs=each(lambda new, old: torch.where(rows(done, new), new, old), fresh, step.obs)
        )

    def _reset_only(self, done: Tensor) -> Any:
        """Under Gymnasium's name for the copies, and under ManiSkill's."""
        holder = holder_of(self.env, "episode_length_buf")
        ages = None if holder is None else holder.episode_length_buf.clone()
        observation = self.env.reset(options={"reset_mask": done.clone(), "env_idx": done.nonzero()[:, 0]})[0]
        if holder is not None and ((holder.episode_length_buf != ages) & ~done).any():
            raise EnvironmentFault('reset() must reset only the copies in options["reset_mask"]')
        return observation

    def _read_final(self, final: Any, obs: Observation) -> Observation:
        if not (isinstance(final, np.ndarray) and final.dtype == object):
            return self._read(final)
        # Gymnasium's own vector environments list one observation for each copy that ended.
        last = each(torch.clone, obs)
        for row in np.flatnonzero([part is not None for part in final]).tolist():
            parts = split_observation(self.spaces.observation, final[row])
            for leaf in self.spaces.inputs:
                last[leaf.name][row] = torch.as_tensor(parts[leaf.name])
        return last


def open_simulator(env: Any, source: EnvSource, observed: Any = None) -> TensorBatch:
    """`observed` is what a simulator in Gymnasium's form gave when it was reset."""

    def adapt() -> TensorBatch:
        return RslRlBatch(env, source) if observed is None else TensorVector(env, source, observed)

    with ExitStack() as on_failure:
        on_failure.callback(making.release, innermost(env))
        if hasattr(env, "close"):
            on_failure.callback(env.close)
        batch = making.construct(source.name, adapt)
        on_failure.pop_all()
    return batch
