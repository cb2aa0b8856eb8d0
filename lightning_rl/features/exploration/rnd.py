"""Random network distillation (Burda et al., arXiv 1810.12894)."""

from typing import Any

import torch
from torch import Tensor, nn

from lightning_rl.core.algorithm import Algorithm, Metrics
from lightning_rl.features.exploration.prediction import PredictionBonus
from lightning_rl.functional.tensors import Observation, move
from lightning_rl.networks.embedding import Tower
from lightning_rl.networks.normalizers import Normalizer
from lightning_rl.networks.preprocess import Preprocess

#: Standardised inputs are clipped to ± this.
INPUT_LIMIT = 5.0


class RND(PredictionBonus):
    """Pays for the error in imitating a fixed random network on the next observation.

    Args:
        scale: Multiplies the error, which is first divided by its running standard deviation.
    """

    name = "rnd"

    def __init__(self, scale: float = 0.01, **kwargs: Any) -> None:
        super().__init__(scale=scale, **kwargs)

    def build(self, algorithm: Algorithm) -> None:
        if self.has_networks:
            return
        self.preprocess = Preprocess(algorithm.policy.spaces, 1, normalize=False)
        shapes = self.preprocess.shapes
        # Pixels and one-hot codes too: the target cannot learn to suit their scale.
        self.normalizers = nn.ModuleList(map(Normalizer, shapes.values()))
        self.target = Tower(shapes, self.hidden, self.features).requires_grad_(False)
        self.predictor = Tower(shapes, self.hidden, self.features)
        self.errors = Normalizer()

    def watch(self, algorithm: Algorithm, obs: Observation) -> None:
        inputs = self.preprocess(move(obs, algorithm.device))
        for normalizer, values in zip(self.normalizers, inputs.values(), strict=True):
            normalizer.observe(values, algorithm.clock.ranks)  # type: ignore[operator]

    def assess(
        self, obs: Observation, action: Tensor, next_obs: Observation
    ) -> tuple[Tensor, Tensor, Metrics]:
        inputs = {
            name: normalizer(values).clamp(-INPUT_LIMIT, INPUT_LIMIT)
            for normalizer, (name, values) in zip(
                self.normalizers, self.preprocess(next_obs).items(), strict=True
            )
        }
        with torch.no_grad():
            target = self.target(inputs)
        error = (self.predictor(inputs) - target).square().mean(-1)
        return error, error, {"loss/rnd": error}

    def pay(self, algorithm: Algorithm, error: Tensor) -> Tensor:
        self.errors.observe(error, algorithm.clock.ranks)
        return self.scale * error * self.errors.scale
