"""A policy that learns nothing."""

import torch
from torch import Tensor

from lightning_rl.core.batches import Rollout
from lightning_rl.core.policy import Policy
from lightning_rl.functional.tensors import Observation, State
from lightning_rl.networks.encoders import NoEncoder
from lightning_rl.spaces import MASK, Spaces


class RandomPolicy(Policy):
    """Uniform valid actions, each held for 1 to `repeat` steps. It has no deterministic form."""

    def __init__(self, spaces: Spaces, repeat: int = 1) -> None:
        super().__init__(spaces, default_encoder=(NoEncoder, {}))
        self.options, self.repeat = {"repeat": repeat}, repeat

    def log_prob(self, rollout: Rollout) -> Tensor:
        """Runners that work ahead ask for it. Nothing reads it, since an older policy is the same."""
        return torch.zeros_like(rollout.reward)

    def initial_state(self, batch: int) -> State:
        if self.repeat == 1:
            return {}
        action = torch.zeros(batch, self.spaces.action_size, device=self.device)
        return {"action": action, "left": torch.zeros(batch, dtype=torch.int64, device=self.device)}

    def decide(
        self, obs: Observation, state: State, first: Tensor, deterministic: bool
    ) -> tuple[Tensor, State]:
        action, _ = self.act_randomly(obs, state, first)
        if self.repeat == 1:
            return action, state
        hold = (state["left"] > 0) & ~first
        if self.spaces.masked:
            counts = torch.tensor([0, *self.spaces.choices[:-1]], device=first.device)
            held = state["action"][:, self.spaces.continuous :].long() + counts.cumsum(0)
            hold &= obs[MASK].gather(1, held).all(1)
        action = torch.where(hold.unsqueeze(1), state["action"], action)
        left = torch.where(hold, state["left"] - 1, torch.randint_like(state["left"], self.repeat))
        return action, {"action": action, "left": left}
