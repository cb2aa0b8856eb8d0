"""Walking to a goal that is given as an observation (Savinov et al., arXiv 1803.00653)."""

import math
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra
from torch import Tensor

from lightning_rl.core.policy import Policy
from lightning_rl.features.navigation.networks import DistanceNetwork, LocomotionNetwork
from lightning_rl.functional.distributions import MixedDistribution
from lightning_rl.functional.tensors import Observation, State
from lightning_rl.networks.encoders import NoEncoder
from lightning_rl.spaces import Spaces

#: Multiplies logits and means, and divides the noise. Locomotion imitates aimless play, so it is timid.
SHARPNESS = 3.0


def nearest(embeddings: Tensor, landmarks: Tensor) -> Tensor:
    # In doubles, since `cdist` expands the square, and rounding would swap close landmarks.
    return torch.cat(
        [torch.cdist(part, landmarks.double()).argmin(1) for part in embeddings.double().split(4096)]
    )


def choose_landmarks(embeddings: Tensor, count: int) -> list[int]:
    """Up to `count` of these distinct rows, each the farthest from those before, so they spread evenly."""
    if len(embeddings) <= count:
        return list(range(len(embeddings)))
    chosen, gaps = [0], torch.full([len(embeddings)], torch.inf)
    while len(chosen) < count:
        gaps = gaps.minimum((embeddings - embeddings[chosen[-1]]).norm(dim=1))
        chosen.append(int(gaps.argmax()))
    return chosen


class Navigator(Policy):
    """A `Policy` that finds its nearest landmark, and steers for the next one on the way to the goal.

    Call `set_goal`, then `predict` as for any policy.
    """

    def __init__(self, spaces: Spaces, distance: DistanceNetwork, locomotion: LocomotionNetwork) -> None:
        super().__init__(spaces, default_encoder=(NoEncoder, {}))
        self.distance, self.locomotion = distance, locomotion
        self._goal: tuple[Tensor, Tensor] | None = None

    @torch.no_grad()
    def survey(self, obs: Observation, continues: np.ndarray, count: int) -> None:
        """Build the graph from steps in order of time. `continues` says which lead to the step after them."""
        embeddings = self.distance.embedding.of_many(obs)
        # Grid worlds repeat themselves, so this can save most of the work.
        distinct, inverse = embeddings.unique(dim=0, return_inverse=True)
        example = torch.zeros(len(distinct), dtype=torch.int64).scatter(
            0, inverse, torch.arange(len(inverse))
        )
        chosen = choose_landmarks(distinct, count)
        #: The landmarks' observations.
        self.landmarks = {name: part[example[chosen]] for name, part in obs.items()}
        self._places, self._targets = distinct[chosen], self.locomotion.embedding.of_many(self.landmarks)
        at = nearest(distinct, self._places)[inverse].numpy()
        moved = np.flatnonzero(continues[:-1] & (at[:-1] != at[1:]))
        #: How often the agent walked straight from one landmark to another.
        self.edges = csr_array((np.ones(len(moved)), (at[moved], at[moved + 1])), shape=[len(chosen)] * 2)

    @torch.no_grad()
    def set_goal(self, observation: Any, plan: bool = True) -> np.ndarray:
        """Choose where to go. Returns, for each goal, whether any other landmark has a route to it.

        Args:
            observation: The raw observation at the goal, or a batch with one for each environment.
            plan: Follow the shortest route through the landmarks. If false, steer straight for the goal.
        """
        obs, _ = self._read(observation, None, acting=False)
        target = self.locomotion.embedding(obs)
        goals = nearest(self.distance.embedding(obs), self._places).numpy()
        # A crossing that is rare for its landmark is hard to walk, or joins places that only look alike.
        shares = self.edges / self.edges.sum(1).clip(1)[:, None]
        costs = csr_array(shares)
        costs.data = 1 - np.log(costs.data)
        _, onward = dijkstra(costs.T, indices=goals, return_predecessors=True)
        reachable = (onward >= 0).any(1)
        onward[(onward == goals[:, None]) | (not plan)] = -1
        self._goal = target, torch.from_numpy(onward).long()
        return reachable

    def initial_state(self, batch: int) -> State:
        return {"previous": torch.zeros(batch, self._targets.shape[1])}

    def decide(
        self, obs: Observation, state: State, first: Tensor, deterministic: bool
    ) -> tuple[Tensor, State]:
        if self._goal is None:
            raise ValueError("The navigator has no goal. Call set_goal first.")
        if len(self._goal[0]) not in (1, len(first)):
            raise ValueError(f"There are {len(self._goal[0])} goals for {len(first)} observations.")
        goal, onward = (part.expand(len(first), -1) for part in self._goal)
        current = self.locomotion.embedding(obs)
        here = nearest(self.distance.embedding(obs), self._places)
        waypoint = onward.gather(1, here.unsqueeze(1))
        target = torch.where(waypoint < 0, goal, self._targets[waypoint[:, 0].clamp(min=0)])
        previous = torch.where(first.unsqueeze(1), current, state["previous"])
        params = SHARPNESS * self.locomotion.steer(previous, current, target, obs).params
        count = self.spaces.continuous
        params[:, count : 2 * count] = -math.log(SHARPNESS)
        action = MixedDistribution(params, count, self.spaces.choices).sample(deterministic)
        return action, {"previous": current}
