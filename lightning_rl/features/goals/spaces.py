"""The two kinds of goal that are relabelled: an environment's own, and a VAE's latents."""

import torch
from torch import Tensor

from lightning_rl.core.algorithm import Algorithm
from lightning_rl.core.batches import Rollout
from lightning_rl.core.run import LatentSpace
from lightning_rl.errors import ConfigError, notices
from lightning_rl.features.goals.functions import GoalFunction
from lightning_rl.features.goals.relabelling import GoalSpace
from lightning_rl.spaces import Leaf

#: Goals are stored in float32, which can put a rare step on the other side of a threshold.
MISMATCHES_ALLOWED, MISMATCH_SHARE = 2, 1e-3


def _call(function: GoalFunction, achieved: Tensor, goal: Tensor) -> Tensor:
    return torch.from_numpy(function(achieved.cpu().numpy(), goal.cpu().numpy())).to(goal.device)


class EnvGoals(GoalSpace):
    """The goals of a Gymnasium goal environment, judged by a copy of it that is never stepped."""

    def __init__(
        self,
        achieved: Leaf,
        desired: Leaf,
        reward: GoalFunction,
        terminated: GoalFunction | None,
        reward_clip: float | None,
    ) -> None:
        self.achieved, self.desired, self.reward_clip = achieved.name, desired.name, reward_clip
        self._reward, self._terminated = reward, terminated
        self._steps = self._mismatches = 0
        self._told_of_ends = False

    def reward(self, achieved: Tensor, goal: Tensor) -> Tensor:
        reward = _call(self._reward, achieved, goal)
        return reward.clamp(-self.reward_clip, self.reward_clip) if self.reward_clip else reward

    def judge(self, achieved: Tensor, goal: Tensor, ended: Tensor) -> tuple[Tensor, Tensor]:
        if self._terminated is not None:
            # A stored end stands. A fall ends the episode for any goal, and a success is its last step, by
            # which any goal from its future has been reached too.
            ended = ended | (_call(self._terminated, achieved, goal) != 0)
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

    def __init__(self, latents: LatentSpace, achieved: Leaf, desired: Leaf) -> None:
        self.latents, self.achieved, self.desired = latents, achieved.name, desired.name

    def key(self, name: str) -> str:
        return self.latents.key(name)

    def read(self, name: str, stored: Tensor) -> Tensor:
        return self.latents.embed(name, stored)

    def imagine(self, count: int) -> Tensor:
        return self.latents.imagine(count)

    def judge(self, achieved: Tensor, goal: Tensor, ended: Tensor) -> tuple[Tensor, Tensor]:
        # Nothing terminates: with rewards below 0, an end would be worth as much as staying at the goal.
        return -torch.linalg.vector_norm(achieved - goal, dim=-1), torch.zeros_like(ended)
