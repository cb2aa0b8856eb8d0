"""A policy that infers its task from context, as in PEARL (Rakelly et al., arXiv 1903.08254)."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_rl.core.batches import Transitions
from lightning_rl.functional.gaussians import product_of_gaussians
from lightning_rl.functional.tensors import Observation, State, move
from lightning_rl.networks.actions import ActionInput
from lightning_rl.networks.mlp import MLP
from lightning_rl.policies.stochastic import StochasticPolicy
from lightning_rl.spaces import Spaces

MIN_VARIANCE = 1e-6


class ContextPolicy(StochasticPolicy):
    """π(a | s, z), where z describes the task. Until it is given context, z is the prior's mean, 0.

    z travels in the state, so each row of a batch can have its own, and an exported policy takes it as input.
    """

    infers_task = True
    latent: Tensor

    def __init__(
        self,
        spaces: Spaces,
        hidden: Sequence[int],
        activation: str,
        latents: int,
        context_size: int,
        **options: Any,
    ) -> None:
        super().__init__(spaces, hidden, activation, **options)
        self.options |= {"latents": latents, "context_size": context_size}
        #: How many steps the context encoder was trained on. It takes any number.
        self.context_size = context_size
        self.action_input = ActionInput(spaces)
        tuple_size = self.features + self.action_input.size + 1
        self.context_encoder = MLP([tuple_size, *hidden, 2 * latents], activation)
        self.features += latents
        outputs = self.continuous + sum(self.choices)
        self.head = MLP([self.features, *hidden, outputs], activation, output_gain=0.01)
        self.register_buffer("latent", torch.zeros(latents), persistent=False)

    def posterior(self, features: Tensor, action: Tensor, reward: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and variance of z, given tuples (s, a, r) shaped [..., tuples, ·]."""
        tuples = torch.cat([features, self.action_input(action), reward.unsqueeze(-1)], -1)
        mean, spread = self.context_encoder(tuples).chunk(2, -1)
        return product_of_gaussians(mean, F.softplus(spread) + MIN_VARIANCE)

    @torch.no_grad()
    def condition(self, context: Transitions) -> None:
        """Act from now on by the posterior's mean, given transitions in the form that a replay holds."""
        obs, action, reward = move(context[:3], self.device)
        self.latent[:] = self.posterior(self.encode(obs), action, reward)[0] if len(reward) else 0

    def adapt(self, observations: Any, actions: Any, rewards: Any) -> np.ndarray:
        """Infer the task from steps taken in it, in any order. Calls of `predict` with no state then use it.

        Each argument is a batch in the environment's own form, with a row per step. Earlier context is
        forgotten, and an empty batch goes back to the prior. Returns z.
        """
        reward = self._tensor(rewards, np.dtype(np.float32)).reshape(-1)
        if not len(reward):
            return self.latent.zero_().cpu().numpy().copy()
        obs, _ = self._read(observations, None, acting=False)
        try:
            action = self.action_map.invert(list(map(self._tensor, self.spaces.action.flatten(actions))))
        except (LookupError, TypeError, RuntimeError):
            raise ValueError(f"The actions must be a batch from {self.spaces.action.space}.") from None
        if len(set(lengths := (len(obs[self.preprocess.names[0]]), len(action), len(reward)))) > 1:
            raise ValueError(
                "Context has a row per step, but there are {} observations, {} actions and {} rewards. Leave "
                "out an episode's final observation.".format(*lengths)
            )
        if not all(part.isfinite().all() for part in (*obs.values(), action, reward)):
            raise ValueError("The context holds a NaN or an infinity.")
        self.condition(Transitions(obs, action, reward, reward, obs))
        return self.latent.cpu().numpy().copy()

    def initial_state(self, batch: int) -> State:
        return super().initial_state(batch) | {"latent": self.latent.repeat(batch, 1)}

    def decide(
        self, obs: Observation, state: State, first: Tensor, deterministic: bool
    ) -> tuple[Tensor, State]:
        features = torch.cat([self.encode(obs), state["latent"]], -1)
        # Copied, since export leaves out whatever state is handed back untouched.
        return self.distribution(features, obs).sample(deterministic), state | {
            "latent": state["latent"].clone()
        }
