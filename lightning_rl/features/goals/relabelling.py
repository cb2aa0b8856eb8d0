"""Hindsight experience replay (Andrychowicz et al., arXiv 1707.01495), as a rewrite of sampled batches."""

from typing import Literal, cast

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
from lightning_rl.functional.returns import n_step_return
from lightning_rl.functional.tensors import Observation, rows
from lightning_rl.spaces.layout import DESIRED

Strategy = Literal["future", "final"]


class GoalSpace:
    """What a goal is, and what a step towards one is worth. Goals are batches with no axis for frames."""

    #: The names of the leaves that hold where the agent is, and where it should be.
    achieved: str
    desired: str

    def key(self, name: str) -> str:
        """Where a sampled batch has a leaf's goals."""
        return name

    def read(self, name: str, stored: Tensor) -> Tensor:
        """The goals of a leaf as the replay stores it."""
        return stored

    def imagine(self, count: int) -> Tensor:
        """Goals from a prior, if there is one."""
        raise NotImplementedError

    def judge(self, achieved: Tensor, goal: Tensor, ended: Tensor) -> tuple[Tensor, Tensor]:
        """Each step's reward, and whether it terminates. `ended` says if it did under its own goal."""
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
        if n == 1:
            batch = drawn.batch
            achieved = replay.frames.newest(batch.next_obs[goals.key(goals.achieved)])
            reward, ends = goals.judge(achieved, goal, batch.discount == 0)
            return reward, gamma * ~ends
        steps, weight = replay.steps(drawn.rows)
        names = (goals.achieved, goals.desired)
        achieved, original = (goals.read(name, replay.frames.newest(steps.next_obs[name])) for name in names)
        goal = torch.cat([goal] * n).where(rows(changed.repeat(n), original), original)
        reward, ends = (part.view(n, -1) for part in goals.judge(achieved, goal, steps.discount == 0))
        ended_before = ends.cumsum(0) > ends
        return n_step_return(reward, ends, ((weight > 0) & ~ended_before).sum(0), gamma)
