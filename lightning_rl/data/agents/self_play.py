"""The pool of a learner's past selves, and their ratings."""

import copy
import math
import statistics
from collections import defaultdict
from contextlib import closing
from typing import Any, cast

import torch

from lightning_rl.core.batches import Episode
from lightning_rl.core.clock import Cadence
from lightning_rl.core.policy import Policy
from lightning_rl.core.randomness import own_randomness
from lightning_rl.core.run import Run
from lightning_rl.data.collect.episodes import outcome
from lightning_rl.data.collect.whole_episodes import MAX_COPIES, Play, frozen_collector, play_waves
from lightning_rl.envs.agents.options import Agents
from lightning_rl.envs.seeding import RATING, derive_seed
from lightning_rl.envs.source import EnvSource
from lightning_rl.functional.ratings import performance_rating
from lightning_rl.functional.tensors import move
from lightning_rl.policies.opponents import Opponents
from lightning_rl.policies.team import Team
from lightning_rl.spaces import Spaces

SNAPSHOTS_PER_RUN = 20


class SelfPlay:
    """The first snapshot is the policy that training starts from, and is rated 0."""

    def __init__(self, policy: Policy, spaces: Spaces, options: Agents, budget: int) -> None:
        self._policy, self._options = policy, options
        self._cadence = Cadence(options.snapshot_every)
        self._cadence.default_to(budget // SNAPSHOTS_PER_RUN)
        # All are made at once, since runners are sent weights into modules that they already have.
        self._slots = [copy.deepcopy(policy).eval().requires_grad_(False) for _ in range(options.pool_size)]
        self.pool = Opponents(spaces, {"latest": policy} | {str(n): x for n, x in enumerate(self._slots)})
        #: Of every snapshot so far. The last of them are in the slots, by their numbers modulo the size.
        self._ratings = [0.0]
        self._set_chances()

    def _set_chances(self) -> None:
        kept, latest = min(len(self._ratings), len(self._slots)), self._options.latest_share
        self.pool.chances.zero_()[0] = latest
        self.pool.chances[1 : 1 + kept] = (1 - latest) / kept

    def after_round(self, run: Run, team: Team) -> None:
        clock = run.clock
        if not ((due := self._cadence.due(clock)) or clock.over):
            return
        rating, games = self._ratings[-1], self._options.rating_games
        if games and run.evaluation is not None and run.evaluation.cadence.enabled and not run.trial_rounds:
            with clock.timing("evaluate"):
                rating = self._rate(run, team, run.evaluation.max_steps)
            run.algorithm.report({"eval/rating": rating})
        if due:  # Not at the end alone, or a run that is given more steps would differ from a longer one.
            self._slots[len(self._ratings) % len(self._slots)].load_state_dict(self._policy.state_dict())
            self._ratings.append(rating)
            self._cadence.done(clock.step)
            self._set_chances()

    def _rate(self, run: Run, team: Team, max_steps: int) -> float:
        """Both sides sample their actions. Every rank plays the same games."""
        kept = range(len(self._ratings))[-len(self._slots) :]
        ratings = {str(number % len(self._slots)): self._ratings[number] for number in kept}
        each, seed = math.ceil(self._options.rating_games / len(kept)), derive_seed(run.data.seed, RATING)
        source, played = cast(EnvSource, run.data.source), defaultdict[str, list[Episode]](list)
        most = run.data.num_envs if source.vectorization == "subprocess" else MAX_COPIES
        with closing(frozen_collector(team, source, min(each, most))) as collector:
            pool = cast(Opponents, cast(Team, collector.policy).opponents)
            pool.chances.copy_(torch.tensor([name in ratings for name in pool.names]))
            for name in pool.each_alone():
                play = Play(each, derive_seed(seed, run.clock.step, int(name)), False, max_steps)
                with own_randomness(play.seed):
                    played[name] = [game for games, _ in play_waves(collector, play) for game in games]
        scores = [statistics.fmean(map(outcome, games)) for games in played.values()]
        return performance_rating([ratings[name] for name in played], scores, each)

    def state_dict(self) -> dict[str, Any]:
        weights = [move(dict(slot.state_dict()), "cpu") for slot in self._slots[: len(self._ratings)]]
        return {"weights": weights, "ratings": list(self._ratings), "last_step": self._cadence.last_step}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for slot, weights in zip(self._slots, state["weights"], strict=False):
            slot.load_state_dict(weights)
        self._ratings = list(state["ratings"])
        self._cadence.done(state["last_step"])
        self._set_chances()
