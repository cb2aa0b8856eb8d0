"""Bonuses that compare each step with a memory of its episode, by the learned distance."""

import math
from collections.abc import Iterator
from typing import Annotated, Any, cast

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor

from lightning_rl.config.schema import at_least, check_options
from lightning_rl.core.algorithm import Algorithm
from lightning_rl.core.batches import Rollout
from lightning_rl.core.bonus import Bonus
from lightning_rl.core.run import run_of
from lightning_rl.features.navigation.learners import DistanceLearner
from lightning_rl.features.navigation.networks import DistanceNetwork
from lightning_rl.functional.tensors import Observation, merge_steps, to_arrays, to_tensors

#: An observation's arrays by name.
Seen = dict[str, np.ndarray]


class Places:
    """One episode's remembered observations. They are kept raw, since the network goes on learning."""

    def __init__(self, capacity: int, features: int) -> None:
        self.embeddings = np.zeros((capacity, features), np.float32)
        self.seen: list[Seen] = []
        #: For pictures; NaN if the environment reports none.
        self.positions: list[list[float]] = []
        #: Pairs of places between which the agent has walked, and the place where it last was.
        self.edges: set[tuple[int, int]] = set()
        self.current = 0

    def __len__(self) -> int:
        return len(self.seen)

    @property
    def full(self) -> bool:
        return len(self) == len(self.embeddings)

    def put(self, slot: int, seen: Seen, embedding: np.ndarray, position: list[float]) -> None:
        """Replace a place, or add one if `slot` is the next."""
        self.seen[slot : slot + 1] = [{name: part.copy() for name, part in seen.items()}]
        self.positions[slot : slot + 1], self.embeddings[slot] = [position], embedding

    def distances(self, embedding: np.ndarray, offset: float) -> np.ndarray:
        gap = self.embeddings[: len(self)] - embedding
        return expit(np.einsum("ij,ij->i", gap, gap) - offset)

    def state_dict(self) -> dict[str, Any]:
        state = {"seen": self.seen, "positions": self.positions, "edges": sorted(self.edges)}
        return to_tensors(state) | {"current": self.current}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.seen, self.positions = to_arrays(state["seen"]), state["positions"]
        self.edges, self.current = set(state["edges"]), state["current"]


class PlaceBonus(Bonus):
    """Goes by the algorithm's `distance` extension.

    Args:
        memory_size: The most observations that an episode's memory holds.
    """

    def __init__(self, memory_size: Annotated[int, at_least(2)] = 200, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        check_options(PlaceBonus, "explore", locals())
        self.memory_size = memory_size

    def visit(self, places: Places, distances: np.ndarray) -> tuple[float, int | None]:
        """The bonus for a step at these distances from the places, and the slot to remember it in."""
        raise NotImplementedError

    @classmethod
    def refusal(cls, algorithm: Algorithm) -> str | None:
        if algorithm.needs.replay is not None:
            return "it pays for whole fresh rollouts, and not for replay. Use PPO, or the icm or rnd bonus."
        return super().refusal(algorithm)

    def join_extensions(self, algorithm: Algorithm) -> None:
        super().join_extensions(algorithm)
        if "distance" not in algorithm.extensions:
            algorithm.extensions["distance"] = DistanceLearner()

    def build(self, algorithm: Algorithm) -> None:
        self._features = _learner(algorithm).sizes["features"]
        self.memories = [self._empty() for _ in range(run_of(algorithm.trainer).data.num_envs)]
        #: The memory of the episode that ended last.
        self.latest = self._empty()

    def _empty(self) -> Places:
        return Places(self.memory_size, self._features)

    def of_rollout(self, algorithm: Algorithm, rollout: Rollout) -> Tensor:
        network = _learner(algorithm).network
        offset, bonus = network.offset.item(), np.zeros(rollout.reward.shape, np.float32)
        self._refresh(network)
        first, valid, done = (flag.cpu().numpy() for flag in (rollout.first, rollout.valid, rollout.done))
        arrivals = _with_embeddings(network, merge_steps(rollout.next_obs))
        starts = _with_embeddings(network, {k: v[rollout.first] for k, v in rollout.obs.items()})
        unknown = torch.full((*bonus.shape, 2), math.nan)
        positions = (unknown if rollout.position is None else rollout.position).tolist()
        for t, env in np.ndindex(bonus.shape):
            if first[t, env]:
                self.memories[env] = self._empty()
                seen, embedding = next(starts)
                # The position is a step off, since resets report none.
                self.memories[env].put(0, seen, embedding, positions[t][env])
            (seen, embedding), places = next(arrivals), self.memories[env]
            if valid[t, env]:
                bonus[t, env], slot = self.visit(places, places.distances(embedding, offset))
                if slot is not None:
                    places.put(slot, seen, embedding, positions[t][env])
                if done[t, env]:
                    self.latest = places
                    algorithm.meter.add({"explore/memory": len(places)})
        return self.scale * torch.from_numpy(bonus).to(algorithm.device)

    def _refresh(self, network: DistanceNetwork) -> None:
        for places in filter(None, self.memories):
            obs = {k: torch.from_numpy(np.array([seen[k] for seen in places.seen])) for k in places.seen[0]}
            places.embeddings[: len(places)] = network.embedding.of_many(obs).cpu().numpy()

    def snapshot(self) -> dict[str, Any]:
        return {"places": [places.state_dict() for places in (*self.memories, self.latest)]}

    def restore(self, saved: dict[str, Any]) -> None:
        for places, state in zip((*self.memories, self.latest), saved["places"], strict=True):
            places.load_state_dict(state)


def _learner(algorithm: Algorithm) -> DistanceLearner:
    return cast(DistanceLearner, algorithm.extensions["distance"])


def _with_embeddings(network: DistanceNetwork, obs: Observation) -> Iterator[tuple[Seen, np.ndarray]]:
    """Iterates over a batch's observations, each with its embedding."""
    arrays = {name: part.cpu().numpy() for name, part in obs.items()}
    if not len(next(iter(arrays.values()))):
        return
    for row, embedding in enumerate(network.embedding.of_many(obs).cpu().numpy()):
        yield {name: part[row, ...] for name, part in arrays.items()}, embedding


class Episodic(PlaceBonus):
    """Episodic curiosity (Savinov et al., arXiv 1810.02274): d − 0.5, for the 10th-percentile distance d.

    A step is remembered if that is positive; in a full memory, it replaces one at random.

    Args:
        scale: Multiplies the bonus.
    """

    name = "episodic"

    def __init__(self, scale: float = 0.1, **kwargs: Any) -> None:
        super().__init__(scale=scale, **kwargs)

    def visit(self, places: Places, distances: np.ndarray) -> tuple[float, int | None]:
        rank = (len(distances) - 1) // 10
        bonus = float(np.partition(distances, rank)[rank]) - 0.5
        if bonus <= 0:
            return bonus, None
        return bonus, int(torch.randint(len(places), ())) if places.full else len(places)


class Landmarks(PlaceBonus):
    """Grows a graph of each episode's landmarks, and pays for new ones. A full graph takes no more."""

    name = "landmarks"
    #: A step at least this far from every landmark is a new one; within `ARRIVED` of one, it is there.
    NEW, ARRIVED = 0.9, 0.6
    REWARD, STEP_COST, REVISIT_COST = 0.2, 0.001, 0.01

    def landmark_graph(self) -> tuple[list[list[float]], set[tuple[int, int]]]:
        graph = self.latest or self.memories[0]
        return graph.positions, graph.edges

    def visit(self, places: Places, distances: np.ndarray) -> tuple[float, int | None]:
        nearest, came_from = int(distances.argmin()), places.current
        if distances[nearest] >= self.NEW and not places.full:
            places.current = len(places)
            places.edges.add((came_from, places.current))
            return self.REWARD - self.STEP_COST, places.current
        if distances[nearest] >= self.ARRIVED:
            return -self.STEP_COST, None
        for other in np.flatnonzero(distances < self.ARRIVED).tolist():
            if other != came_from:
                places.edges.add((min(came_from, other), max(came_from, other)))
        places.current = nearest
        return -self.STEP_COST - self.REVISIT_COST, None
