"""Random valid actions, for trying an environment out with no policy."""

import numpy as np
import torch
from torch import Tensor

from lightning_rl.envs.agents.seating import Seating
from lightning_rl.envs.batch import EnvBatch
from lightning_rl.functional.tensors import Observation
from lightning_rl.spaces import MASK, Leaf, Spaces


class RandomActions:
    """Draws batches as one array per leaf of the action space. A space's own `sample` is far slower."""

    def __init__(self, spaces: Spaces, seed: int) -> None:
        self.spaces, self.rng = spaces, np.random.default_rng(seed)

    def draw(self, batch: int, mask: np.ndarray | None = None) -> list[np.ndarray]:
        scores = 1 + self.rng.random((batch, sum(self.spaces.choices)))
        options = iter(np.split(scores if mask is None else scores * mask, np.cumsum(self.spaces.choices), 1))
        parts = []
        for leaf in self.spaces.action.leaves:
            if leaf.kind == "discrete":
                index = np.stack([next(options).argmax(1) for _ in range(leaf.size)], 1)
                values = index.reshape(batch, *leaf.shape) + leaf.low
            else:
                values = self._numbers(leaf, batch)
            parts.append(values.astype(leaf.dtype))
        return parts

    def suit(self, obs: Observation) -> list[Tensor]:
        mask, rows = obs[MASK].numpy(force=True) if self.spaces.masked else None, next(iter(obs.values()))
        return [torch.from_numpy(part).to(rows.device) for part in self.draw(len(rows), mask)]

    def _numbers(self, leaf: Leaf, batch: int) -> np.ndarray:
        low, high = leaf.low.astype(float), leaf.high.astype(float)
        near = np.clip(0, low, high)
        ends = np.where(leaf.bounded, low, near - 1), np.where(leaf.bounded, high, near + 1)
        values = self.rng.uniform(*ends, (batch, *leaf.shape)).clip(low, high)
        return values if leaf.dtype.kind == "f" else values.round()


class RandomMoves:
    """The same for each seat of several agents."""

    def __init__(self, seating: Seating, seed: int) -> None:
        self._seating, self._actions = seating, [RandomActions(side.own, seed) for side in seating.sides]

    def suit(self, obs: Observation) -> list[Tensor]:
        return [
            leaf.unflatten(0, (-1, side.size))
            for side, actions in zip(self._seating.sides, self._actions, strict=True)
            for leaf in actions.suit(
                {k: obs[x].flatten(0, 1) for k, x in self._seating.fields[side.name].items()}
            )
        ]


def random_actions(envs: EnvBatch, seed: int) -> RandomActions | RandomMoves:
    return RandomActions(envs.spaces, seed) if envs.seating is None else RandomMoves(envs.seating, seed)
