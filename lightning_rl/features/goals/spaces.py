"""The two kinds of goal that are relabelled: an environment's own, and a VAE's latents."""

import numpy as np
import torch
from torch import Tensor

from lightning_rl.core.algorithm import Algorithm
from lightning_rl.core.batches import Rollout
from lightning_rl.core.run import LatentSpace
from lightning_rl.errors import notices
from lightning_rl.features.goals.functions import GoalFunction, Infos
from lightning_rl.features.goals.relabelling import GoalSpace, Steps
from lightning_rl.features.goals.remainder import RemainderCheck, remainder
from lightning_rl.features.goals.stored_infos import StoredInfos
from lightning_rl.spaces import Leaf


def _call(function: GoalFunction, achieved: Tensor, goal: Tensor, infos: Infos | None) -> Tensor:
    return torch.from_numpy(function(achieved.cpu().numpy(), goal.cpu().numpy(), infos)).to(goal.device)


class EnvGoals(GoalSpace):
    """The goals of a Gymnasium goal environment, judged by a copy of it that plays no episodes."""

    def __init__(
        self,
        achieved: Leaf,
        desired: Leaf,
        reward: GoalFunction,
        terminated: GoalFunction | None,
        check: RemainderCheck,
        infos: StoredInfos | None,
    ) -> None:
        self.achieved, self.desired, self.infos = achieved.name, desired.name, infos
        self._reward, self._terminated, self._check = reward, terminated, check
        self._told_of_ends = False

    def judge(self, steps: Steps, goal: Tensor) -> tuple[Tensor, Tensor]:
        infos = self.infos.at(steps.rows) if self.infos else None
        ended, clip = steps.ended, self._check.clip
        if self._terminated is not None:
            # A stored end stands. A fall ends the episode for any goal, and a success is its last step, by
            # which any goal from its future has been reached too.
            ended = ended | (_call(self._terminated, steps.achieved, goal, infos) != 0)
        old, new = (_call(self._reward, steps.achieved, aim, infos) for aim in (steps.desired, goal))
        reward = new + remainder(steps.reward, old, clip)
        return reward.clamp(-clip, clip) if clip else reward, ended

    def observe(self, algorithm: Algorithm, rollout: Rollout) -> None:
        if not rollout.steps:
            return
        valid, infos = rollout.valid, None
        if self.infos and rollout.carried is not None:
            infos = list(map(self.infos.layout.unpack, np.asarray(rollout.carried[valid])))
        achieved, desired = (rollout.next_obs[name][valid] for name in (self.achieved, self.desired))
        self._check.see(rollout.reward[valid], _call(self._reward, achieved, desired, infos))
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

    def judge(self, steps: Steps, goal: Tensor) -> tuple[Tensor, Tensor]:
        # Nothing terminates: with rewards below 0, an end would be worth as much as staying at the goal.
        return -torch.linalg.vector_norm(steps.achieved - goal, dim=-1), torch.zeros_like(steps.ended)
