"""A cheap batched simulator in rsl_rl's form, for trying that path out and timing it."""

from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

JOINTS, SECONDS, MAX_TORQUE, MAX_SPEED = 6, 0.05, 4.0, 6.0


class Servos:
    """Six coupled joints must hold target angles against loads that only the critic is told.

    A step pays up to 1. An episode ends after 200 steps, or when a joint turns too fast.
    """

    num_actions, max_episode_length = JOINTS, 200

    def __init__(self, num_envs: int = 4096, device: str = "cpu") -> None:
        self.num_envs, self.device, self.cfg = num_envs, device, dict[str, Any]()
        self.episode_length_buf = torch.zeros(num_envs, dtype=torch.long, device=device)
        #: Each joint's angle, speed, target, last torque and load.
        self.state = self._fresh()

    def _fresh(self) -> Tensor:
        spread = torch.tensor([0.5, 0.0, 1.0, 0.0, 2.0], device=self.device)[:, None, None]
        return spread * (2 * torch.rand(5, self.num_envs, JOINTS, device=self.device) - 1)

    def reset(self) -> None:
        self.state = self._fresh()
        self.episode_length_buf.zero_()

    def get_observations(self) -> TensorDict:
        groups = {
            "policy": torch.cat(self.state[:4].unbind(), 1),
            "critic": torch.cat(self.state.unbind(), 1),
        }
        return TensorDict(groups, [self.num_envs])

    def step(self, actions: Tensor) -> tuple[TensorDict, Tensor, Tensor, dict[str, Any]]:
        angle, speed, target, _, load = self.state
        torque = actions.clamp(-1, 1)
        pull = 0.5 * (angle.roll(1, 1) - angle) - 2 * angle.sin() - 0.5 * speed
        speed = speed + SECONDS * (MAX_TORQUE * torque + load + pull)
        angle = angle + SECONDS * speed
        error = (angle - target).square()
        reward = (-4 * error).exp().mean(1) - 0.01 * actions.square().mean(1)
        self.episode_length_buf += 1
        broken = (speed.abs() > MAX_SPEED).any(1)
        time_outs = (self.episode_length_buf >= self.max_episode_length) & ~broken
        done = broken | time_outs
        moved = torch.stack([angle, speed, target, torque, load])
        self.state = torch.where(done[:, None], self._fresh(), moved)
        self.episode_length_buf.masked_fill_(done, 0)
        return (
            self.get_observations(),
            reward,
            done,
            {"time_outs": time_outs, "log": {"/error": error.mean()}},
        )

    def state_dict(self) -> dict[str, Tensor]:
        return {"state": self.state, "ages": self.episode_length_buf}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.state, self.episode_length_buf = state["state"], state["ages"]
