"""Hindsight experience replay (Andrychowicz et al., arXiv 1707.01495), as a rewrite of sampled batches."""

from typing import Any, Literal, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from lightning_rl.core.algorithm import Algorithm
from lightning_rl.core.batches import Drawn, Rollout, Transitions
from lightning_rl.core.bonus import Bonus
from lightning_rl.core.extension import Extension
from lightning_rl.data.pairing import transitions_refusal
from lightning_rl.data.replay.transitions import Replay
from lightning_rl.features.goals.episode_ends import EpisodeEnds
from lightning_rl.features.goals.stored_infos import StoredInfos
from lightning_rl.functional.returns import n_step_return
from lightning_rl.functional.tensors import Observation, rows
from lightning_rl.spaces.layout import DESIRED

Strategy = Literal["future", "final"]


class Steps(NamedTuple):
    """Single steps as they were collected, and their rows in the replay."""

    achieved: Tensor
    desired: Tensor
    reward: Tensor
    ended: Tensor
    rows: np.ndarray


class GoalSpace:
    """What a goal is, and what a step towards one is worth. Goals are batches with no axis for frames."""

    #: The names of the leaves that hold where the agent is, and where it should be.
    achieved: str
    desired: str
    #: What `judge` needs of each step's `info`, if anything.
    infos: StoredInfos | None = None

    def key(self, name: str) -> str:
        """Where a sampled batch has a leaf's goals."""
        return name

    def read(self, name: str, stored: Tensor) -> Tensor:
        """The goals of a leaf as the replay stores it."""
        return stored

    def imagine(self, count: int) -> Tensor:
        """Goals from a prior, if there is one."""
        raise NotImplementedError

    def judge(self, steps: Steps, goal: Tensor) -> tuple[Tensor, Tensor]:
        """Each step's reward under a goal, and whether it then terminates."""
        raise NotImplementedError

    def observe(self, algorithm: Algorithm, rollout: Rollout) -> None:
        """See fresh data."""


class Relabelling(Extension):
    """A sampled transition keeps its goal, or gets one from the prior or from its episode's future.

    TorchRL's `HERReplayBuffer` needs one stream of whole TensorDicts, and knows neither n-step sums,
    terminations that depend on the goal, nor latents.
    """

    name = "goals"
    precedence = -1  # A reward that it replaces must hold no bonus yet.

    def __init__(self, goals: GoalSpace, strategy: Strategy, kept: float, prior: float) -> None:
        super().__init__()
        self.goals, self.strategy, self.kept, self.prior = goals, strategy, kept, prior
        self._ends: EpisodeEnds | None = None
        self.rewrites_fresh = goals.infos is not None

    @classmethod
    def refusal(cls, algorithm: Algorithm) -> str | None:
        replay, others = algorithm.needs.replay, algorithm.extensions.values()
        if replay and replay.n_step > 1 and any(isinstance(part, Bonus) for part in others):
            return "with a bonus, --model.n_step must be 1."
        if any(keys is not None and DESIRED not in keys for keys in algorithm.observation_groups):
            return f"--model.actor_obs and --model.critic_obs must each list {DESIRED}."
        return transitions_refusal(algorithm)

    def observe(self, algorithm: Algorithm, rollout: Rollout) -> None:
        self.goals.observe(algorithm, rollout)
        # The networks will be given achieved goals as desired ones, so their statistics must cover those.
        reached = rollout.obs | {self.goals.desired: rollout.next_obs[self.goals.achieved]}
        for part in algorithm.perceptions():
            part.preprocess.observe(reached, algorithm.clock.ranks)

    def rewrite_fresh(self, algorithm: Algorithm, rollout: Rollout) -> Rollout:
        cast(StoredInfos, self.goals.infos).add(rollout)
        return rollout

    def snapshot(self) -> dict[str, Any]:
        return {"infos": self.goals.infos.snapshot()} if self.goals.infos else {}

    def restore(self, saved: dict[str, Any]) -> None:
        if self.goals.infos and "infos" in saved:
            self.goals.infos.restore(saved["infos"])

    @torch.no_grad()
    def rewrite_drawn(self, algorithm: Algorithm, drawn: Drawn) -> Transitions:
        batch, replay, key = drawn.batch, cast(Replay, drawn.source), self.goals.key(self.goals.desired)
        goal, changed = self._choose(replay, drawn.rows, replay.frames.newest(batch.next_obs[key]))
        reward, discount = self._score(replay, drawn, goal, changed)
        algorithm.meter.add({"replay/relabelled_reward": reward.mean()})

        def aim(obs: Observation) -> Observation:
            every_frame = goal.unsqueeze(1) if replay.frames.stack > 1 else goal
            return obs | {key: every_frame.where(rows(changed, obs[key]), obs[key])}

        return batch._replace(
            obs=aim(batch.obs), reward=reward, discount=discount, next_obs=aim(batch.next_obs)
        )

    def _choose(self, replay: Replay, index: np.ndarray, original: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's goal, and whether it is a new one."""
        goals, goal = self.goals, original.clone()
        # From torch's generator, which a checkpoint holds.
        kind, place = torch.rand(2, len(goal), dtype=torch.float64).numpy()
        changed, reached = kind >= self.kept, kind >= self.kept + self.prior
        if (chosen := np.flatnonzero(changed & ~reached)).size:
            goal[torch.from_numpy(chosen)] = goals.imagine(len(chosen))
        if (chosen := np.flatnonzero(reached)).size:
            time, env = replay.locate(index[chosen])
            if self._ends is None or self._ends.frames is not replay.frames:
                self._ends = EpisodeEnds(replay.frames)
            later = self._ends.last(time, env)
            if self.strategy == "future":
                later = time + (place[chosen] * (later - time + 1)).astype(np.int64)
            stored = replay.frames.newest(replay.frames.next_observation(later, env)[goals.achieved])
            goal[torch.from_numpy(chosen)] = goals.read(goals.achieved, stored.to(goal.device)).to(goal.dtype)
        return goal, torch.from_numpy(changed).to(goal.device)

    def _score(self, replay: Replay, drawn: Drawn, goal: Tensor, changed: Tensor) -> tuple[Tensor, Tensor]:
        """The rewards and discounts. A sum over n steps stops early where the new goal ends the episode."""
        goals, n, gamma = self.goals, replay.needs.n_step, replay.needs.gamma
        names, newest = (goals.achieved, goals.desired), replay.frames.newest
        if n == 1:
            batch = drawn.batch
            achieved, original = (newest(batch.next_obs[goals.key(name)]) for name in names)
            reward, ends = goals.judge(
                Steps(achieved, original, batch.reward, batch.discount == 0, drawn.rows), goal
            )
            return reward, gamma * ~ends
        single, weight = replay.steps(drawn.rows)
        achieved, original = (goals.read(name, newest(single.next_obs[name])) for name in names)
        ahead = (weight > 0).cumsum(0).numpy(force=True) - 1  # A sum that has ended repeats its last step.
        index = (drawn.rows + ahead * replay.num_envs).ravel() % replay.capacity
        steps = Steps(achieved, original, single.reward, single.discount == 0, index)
        goal = torch.cat([goal] * n).where(rows(changed.repeat(n), original), original)
        reward, ends = (part.view(n, -1) for part in goals.judge(steps, goal))
        ended_before = ends.cumsum(0) > ends
        return n_step_return(reward, ends, ((weight > 0) & ~ended_before).sum(0), gamma)
