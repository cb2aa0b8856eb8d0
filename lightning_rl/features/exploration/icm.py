"""The intrinsic curiosity module (Pathak et al., arXiv 1705.05363)."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_rl.config.schema import Positive, check_options
from lightning_rl.core.algorithm import Algorithm, Metrics
from lightning_rl.features.exploration.prediction import PredictionBonus
from lightning_rl.functional.tensors import Observation
from lightning_rl.networks.actions import ActionInput
from lightning_rl.networks.embedding import ActionHead, Embedding
from lightning_rl.networks.mlp import MLP

#: The paper's β.
FORWARD_WEIGHT = 0.2


class ICM(PredictionBonus):
    """Pays for a forward model's error, in features that it learns together with an inverse model.

    Those features keep what the agent can affect, so noise elsewhere in the observation earns little.

    Args:
        scale: Multiplies the error.
        cap: The largest bonus.
    """

    name = "icm"

    def __init__(self, scale: float = 0.05, cap: Positive = 0.1, **kwargs: Any) -> None:
        super().__init__(scale=scale, **kwargs)
        check_options(ICM, "explore", locals())
        self.cap = cap

    def build(self, algorithm: Algorithm) -> None:
        if self.has_networks:
            return
        spaces = algorithm.policy.spaces
        self.embedding = Embedding(spaces, self.hidden, self.features)
        self.inverse_model = ActionHead(spaces, [2 * self.features, *self.hidden])
        self.action_input = ActionInput(spaces)
        self.forward_model = MLP(
            [self.features + self.action_input.size, *self.hidden, self.features], "relu"
        )

    def watch(self, algorithm: Algorithm, obs: Observation) -> None:
        self.embedding.preprocess.observe(obs, algorithm.clock.ranks)

    def assess(
        self, obs: Observation, action: Tensor, next_obs: Observation
    ) -> tuple[Tensor, Tensor, Metrics]:
        # Of unit scale, or the features would grow as they learn until every bonus stood at the cap.
        phi, next_phi = (F.layer_norm(self.embedding(part), [self.features]) for part in (obs, next_obs))
        inverse = -self.inverse_model(torch.cat([phi, next_phi], -1), obs).log_prob(action)
        predicted = phi + self.forward_model(torch.cat([phi, self.action_input(action)], -1))
        error = 0.5 * (predicted - next_phi).square().sum(-1)
        # As in the paper, both losses shape the features. Without this one's, familiar steps stay surprising.
        loss = (1 - FORWARD_WEIGHT) * inverse + FORWARD_WEIGHT * error / self.features
        return error, loss, {"loss/icm_inverse": inverse, "loss/icm_forward": error}

    def pay(self, algorithm: Algorithm, error: Tensor) -> Tensor:
        return (self.scale * error).clamp(max=self.cap)
