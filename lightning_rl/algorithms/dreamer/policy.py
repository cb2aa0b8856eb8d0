"""DreamerV3's policy: it follows the latent state, and acts on that."""

from typing import Any

import torch
from torch import Tensor
from torchrl.modules import DreamerV3MLP

from lightning_rl.algorithms.dreamer.codec import Encoder
from lightning_rl.algorithms.dreamer.latents import mixed_softmax
from lightning_rl.algorithms.dreamer.rssm import RSSM
from lightning_rl.core.policy import Policy
from lightning_rl.functional.distributions import MixedDistribution, forbid
from lightning_rl.functional.tensors import Observation, State
from lightning_rl.networks.actions import ActionInput
from lightning_rl.spaces import MASK, Spaces

MIN_STD, MAX_STD = 0.1, 1.0


class LatentPolicy(Policy):
    """The encoder, the RSSM and the actor. Its state is the latent state and the action last taken."""

    recorded = ("latent",)

    def __init__(
        self,
        spaces: Spaces,
        deter: int,
        hidden: int,
        latents: int,
        classes: int,
        layers: int,
        depth: int,
        **options: Any,
    ) -> None:
        sizes = {"hidden": hidden, "layers": layers, "depth": depth}
        super().__init__(spaces, **options, default_encoder=(Encoder, sizes))
        self.options |= sizes | {"deter": deter, "latents": latents, "classes": classes}
        self.continuous, self.choices = spaces.continuous, spaces.choices
        self.action_input, logits = ActionInput(spaces), sum(self.choices)
        self.rssm = RSSM(self.features, self.action_input.size, deter, hidden, latents, classes)
        self.actor = DreamerV3MLP(self.rssm.size, 2 * self.continuous + logits, layers, hidden, outscale=0.01)

    def initial_state(self, batch: int) -> State:
        widths = {"latent": self.rssm.size, "action": self.spaces.action_size}
        return {name: torch.zeros(batch, width, device=self.device) for name, width in widths.items()}

    def distribution(self, latent: Tensor, mask: Tensor | None) -> MixedDistribution:
        outputs, count = self.actor(latent).float(), self.continuous
        parts = []
        if count:
            std = MIN_STD + (MAX_STD - MIN_STD) * (outputs[..., count : 2 * count] + 2).sigmoid()
            parts += [outputs[..., :count].tanh(), std.log()]
        if self.choices:
            groups = forbid(outputs[..., 2 * count :], mask).split(self.choices, -1)
            # Masked again, since the uniform mix brings forbidden choices back.
            parts.append(forbid(torch.cat([mixed_softmax(group) for group in groups], -1).log(), mask))
        return MixedDistribution(torch.cat(parts, -1), count, self.choices)

    def perceive(self, obs: Observation, state: State, first: Tensor, sample: bool) -> Tensor:
        latent, action = state["latent"], self.action_input(state["action"])
        return self.rssm(
            latent, self.encode(obs), action, first, self.rssm.noise(latent) if sample else None
        )[0]

    def decide(
        self, obs: Observation, state: State, first: Tensor, deterministic: bool
    ) -> tuple[Tensor, State]:
        latent = self.perceive(obs, state, first, sample=not deterministic)
        action = self.distribution(latent, obs[MASK] if self.spaces.masked else None).sample(deterministic)
        return action, {"latent": latent, "action": action}

    def having_taken(self, state: State, action: Tensor) -> State:
        return state | {"action": action}

    def act_randomly(self, obs: Observation, state: State, first: Tensor) -> tuple[Tensor, State]:
        action, _ = super().act_randomly(obs, state, first)
        return action, {"latent": self.perceive(obs, state, first, sample=True), "action": action}
