"""The two kinds of goal that are relabelled: an environment's own, and a VAE's latents."""

import contextlib
import copy
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from lightning_rl.core.algorithm import Algorithm
from lightning_rl.core.batches import Rollout
from lightning_rl.envs.reading import fault_from
from lightning_rl.errors import ConfigError, TrainingError, notices
from lightning_rl.extensions.online_vae import Latents
from lightning_rl.extensions.relabelling import GoalSpace
from lightning_rl.networks.vae import latent_key
from lightning_rl.spaces import Leaf

#: Goals are stored in float32, which can put a rare step on the other side of a threshold.
MISMATCHES_ALLOWED, MISMATCH_SHARE = 2, 1e-3
#: Pairs of goals on which a function is tried. Prime, so that it is seldom a side of a goal too.
PROBES = 11


class GoalFunction:
    """An environment's `compute_…(achieved_goal, desired_goal, info)`, for batches of goals.

    Many take a batch and return one number for all of it. So it is called row by row, unless both ways
    agree on some examples.
    """

    def __init__(self, name: str, function: Callable[..., Any], leaf: Leaf, examples: np.ndarray) -> None:
        self.name, self.function, self.dtype = name, function, leaf.dtype
        # Every other pair is a success.
        desired = examples.copy()
        desired[1::2] = np.roll(examples, 1, 0)[1::2]
        together = None
        with contextlib.suppress(Exception):
            together = self._together(examples, desired)
        try:
            apart = self._apart(examples, desired)
        except Exception as error:
            if together is None:
                raise ConfigError(
                    f"--goals.relabel calls {name}(achieved_goal, desired_goal, info) with an empty info, "
                    f"since replay keeps none. It failed: {fault_from(error)}"
                ) from error
            apart = together
        self.batched = together is not None and np.allclose(together, apart, atol=1e-5)

    def _together(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        # An array of infos, as Stable-Baselines3 passes.
        values = self.function(achieved, desired, np.full(len(achieved), {}))
        return np.broadcast_to(np.asarray(values, np.float32).ravel(), len(achieved))

    def _apart(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        values = [self.function(*pair, {}) for pair in zip(achieved, desired, strict=True)]
        return np.array(values, np.float32).reshape(len(achieved))

    def __call__(self, achieved: Tensor, desired: Tensor) -> Tensor:
        goals = [part.cpu().numpy().astype(self.dtype) for part in (achieved, desired)]
        try:
            values = (self._together if self.batched else self._apart)(*goals)
        except Exception as error:
            raise TrainingError(f"The environment's {self.name} failed: {fault_from(error)}.") from error
        return torch.from_numpy(values.copy()).to(achieved.device)


class EnvGoals(GoalSpace):
    """The goals of a Gymnasium goal environment, judged by a copy of it that is never stepped."""

    def __init__(self, env: gym.Env, achieved: Leaf, desired: Leaf, reward_clip: float | None) -> None:
        self.achieved, self.desired, self.reward_clip = achieved.name, desired.name, reward_clip
        space: Any = env.observation_space
        for key in desired.path:
            space = space[key]
        space = copy.deepcopy(space)
        space.seed(0)
        examples = np.array([space.sample() for _ in range(PROBES)])

        def find(name: str) -> GoalFunction:
            return GoalFunction(name, env.get_wrapper_attr(name), desired, examples)

        self._reward, self._terminated = find("compute_reward"), None
        if env.has_wrapper_attr("compute_terminated"):
            try:
                self._terminated = find("compute_terminated")
            except ConfigError as error:
                if not isinstance(error.__cause__, NotImplementedError):  # Left abstract.
                    raise
        self._steps = self._mismatches = 0
        self._told_of_ends = False

    def reward(self, achieved: Tensor, goal: Tensor) -> Tensor:
        reward = self._reward(achieved, goal)
        return reward.clamp(-self.reward_clip, self.reward_clip) if self.reward_clip else reward

    def judge(self, achieved: Tensor, goal: Tensor, ended: Tensor) -> tuple[Tensor, Tensor]:
        if self._terminated is not None:
            # A stored end stands. A fall ends the episode for any goal, and a success is its last step, by
            # which any goal from its future has been reached too.
            ended = ended | (self._terminated(achieved, goal) != 0)
        return self.reward(achieved, goal), ended

    def observe(self, algorithm: Algorithm, rollout: Rollout) -> None:
        """Refuse an environment that pays something else than it computes: the agent would learn that."""
        if not rollout.steps:
            return
        paid = rollout.reward[rollout.valid]
        computed = self.reward(
            *(rollout.next_obs[name][rollout.valid] for name in (self.achieved, self.desired))
        )
        wrong = ~torch.isclose(computed, paid, rtol=1e-3, atol=1e-4)
        self._steps, self._mismatches = self._steps + len(paid), self._mismatches + int(wrong.sum())
        if self._mismatches > MISMATCHES_ALLOWED + MISMATCH_SHARE * self._steps:
            raise ConfigError(
                f"--goals.relabel needs compute_reward to give what a step pays, but it gave "
                f"{computed[wrong][0]:g} for a step that paid {paid[wrong][0]:g}. Does a wrapper or a task "
                "change the reward or the goals, or does the reward depend on the action or on info?"
            )
        if self._terminated is None and not self._told_of_ends and rollout.terminated.any():
            self._told_of_ends = True
            notices.warning(
                "The environment has no compute_terminated, so reaching a relabelled goal ends no episode. "
                "If its episodes end on success, add that method."
            )


class LatentGoals(GoalSpace):
    """Goals in a VAE's latent space, with the reward −‖z − z_goal‖ (Nair et al., arXiv 1807.04742)."""

    def __init__(self, latents: Latents, achieved: Leaf, desired: Leaf) -> None:
        self.latents, self.achieved, self.desired = latents, achieved.name, desired.name

    def key(self, name: str) -> str:
        return latent_key(name)

    def read(self, name: str, stored: Tensor) -> Tensor:
        return self.latents.stage.embed(name, stored)

    def imagine(self, count: int) -> Tensor:
        return self.latents.imagine(count)

    def judge(self, achieved: Tensor, goal: Tensor, ended: Tensor) -> tuple[Tensor, Tensor]:
        # Nothing terminates: with rewards below 0, an end would be worth as much as staying at the goal.
        return -torch.linalg.vector_norm(achieved - goal, dim=-1), torch.zeros_like(ended)
