"""A run's policies: the algorithm's own, its partners', the fixed ones and the pool."""

import math
from collections.abc import Sequence
from typing import Any, cast

from torch import nn
from torch.optim import Optimizer

from lightning_rl.core import partners
from lightning_rl.core.algorithm import Algorithm
from lightning_rl.core.batches import Rollout, Round
from lightning_rl.core.extension import Extension
from lightning_rl.core.policy import Policy
from lightning_rl.core.run import Run
from lightning_rl.data.agents.central_critic import describe_alone, read_central_state
from lightning_rl.data.agents.players import FixedPlayers
from lightning_rl.data.agents.self_play import SelfPlay
from lightning_rl.envs.agents.options import Agents
from lightning_rl.envs.agents.seating import Seating, Side
from lightning_rl.errors import ConfigError
from lightning_rl.policies.team import Team
from lightning_rl.spaces import Spaces

#: Among the algorithm's extensions.
KEY = "agents"
#: A turn-based rollout's length is rounded up to a multiple of this share, since each is compiled apart.
LENGTH_STEP = 1 / 8


class Roster(Extension):
    """The algorithm learns the first policy. As its extension, this has the others' weights and optimisers
    saved with its own. The fixed policies and the pool are no submodules, so a warm start leaves them alone.
    """

    learners: nn.ModuleDict

    def __init__(self) -> None:
        super().__init__()
        self._saved: dict[str, Any] = {"frozen": {}, "self_play": None}
        self._teams: dict[bool, Team] = {}
        self._self_play: SelfPlay | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {name: part for name, part in super().__getstate__().items() if name != "_run"}

    def join(self, run: Run, seating: Seating, options: Agents) -> None:
        """Before the networks are built. A second `fit` keeps the partners and the pool."""
        self._saved, self._teams, self._self_play, self._following = self.snapshot(), {}, None, False
        if self._saved["self_play"] is not None:
            self._saved["self_play"]["last_step"] = 0
        self._run, self.seating, self._options, self.lead = run, seating, options, seating.learners[0]
        self._prepare(run.algorithm, self.lead)

    def spaces_of(self, side: Side) -> Spaces:
        return side.spaces.with_images(self._run.algorithm.images_option)

    def _prepare(self, learner: Algorithm, side: Side) -> None:
        if reason := learner.refusal(side.spaces):
            name, space = type(learner).__name__, side.own.action.space
            raise ConfigError(f"{name} cannot serve {space}, in which {side.agents[0]} acts: {reason}")
        if self._options.central_critic:
            read_central_state(learner, side)

    def build(self, algorithm: Algorithm) -> None:
        others = self.seating.learners[1:]
        if not self.has_networks:
            self.learners = nn.ModuleDict({_key(side): partners.new_partner(algorithm) for side in others})
            for side in others:
                self._prepare(self._learner(side), side)
                self._learner(side).build_as_partner(self.spaces_of(side))
        if list(self.learners) != list(map(_key, others)) or not all(
            self._learner(side).policy.spaces.same_as(self.spaces_of(side)) for side in others
        ):
            raise ConfigError(f"This {type(algorithm).__name__} was built for other agents.")

    def _learner(self, side: Side) -> Algorithm:
        return self._run.algorithm if side is self.lead else cast(Algorithm, self.learners[_key(side)])

    def configure_optimizers(self) -> Sequence[Optimizer]:
        return [x for side in self.seating.learners[1:] for x in partners.optimizers_of(self._learner(side))]

    def player(self, training: bool) -> Team:
        """Made when first asked for, since only then are the weights loaded and on their device."""
        if training not in self._teams:
            if training and self._options.self_play:
                self._self_play = SelfPlay(
                    self._run.algorithm.policy, self.lead.own, self._options, self._run.clock.budget
                )
                if self._saved["self_play"] is not None:
                    self._self_play.load_state_dict(self._saved["self_play"])
            pool = self._self_play.pool if training and self._self_play else None
            fixed = FixedPlayers(self._saved["frozen"], self._run.tracking_uri)
            self._teams[training] = fixed.team(self.seating, self._options, self._policy, pool)
        return self._teams[training]

    def _policy(self, side: Side) -> Policy:
        return self._learner(side).policy

    def share_out(self, batch: Round) -> list[Rollout]:
        """Replace a round's games with each learning policy's own steps, and return those."""
        joint, ranks = cast(Rollout, batch.rollout), self._run.clock.ranks
        steps, unit = len(joint.reward), math.ceil(len(joint.reward) * LENGTH_STEP)

        def length(most: int) -> int:
            """The same on every rank, since they must make as many updates."""
            return min(math.ceil(max(*ranks.gather(most), 1) / unit) * unit, steps)

        team, learners = self.player(training=True), self.seating.learners
        batch.rollout, *batch.others = own = [
            team.rollout_of(x, joint, length, self._skips) for x in learners
        ]
        return own

    def own_steps(self, joint: Rollout) -> Rollout:
        return self.player(training=False).rollout_of(
            self.lead, joint, lambda most: max(most, 1), self._skips
        )

    @property
    def _skips(self) -> bool:
        """Whether the replay leaves out the rows that are not valid."""
        return bool((replay := self._run.algorithm.needs.replay) and replay.length)

    def learn(self, batch: Round, progress: float) -> None:
        leader, sides = self._run.algorithm, self.seating.learners
        if not self._following:
            self._following = True
            for side in sides[1:]:
                partners.follow(self._learner(side), leader, _prefix(side))
        for side, own in zip(sides, [batch, *(Round(x, None) for x in batch.others)], strict=True):
            partners.learn(self._learner(side), own, progress, _prefix(side) if batch.others else "")

    def after_round(self) -> None:
        if self._self_play is not None:
            self._self_play.after_round(self._run, self.player(training=True))

    def describe(self) -> dict[str, Any]:
        """What loading a policy, or playing the whole team again, needs of any checkpoint."""
        policies = {
            side.name: {
                "agents": list(map(str, side.agents)),
                "policy": describe_alone(self._policy(side), side),
                "prefix": "policy."
                if side is self.lead
                else f"extensions.{KEY}.learners.{_key(side)}.policy.",
            }
            for side in self.seating.learners
        }
        return {"policies": policies, "frozen": self._saved["frozen"]}

    def snapshot(self) -> dict[str, Any]:
        return self._saved | ({"self_play": self._self_play.state_dict()} if self._self_play else {})

    def restore(self, saved: dict[str, Any]) -> None:
        self._saved, self._teams, self._self_play = saved, {}, None


def _key(side: Side) -> str:
    """A bare name, such as `keys`, may be one of a module's attributes."""
    return f"policy_{side.name}"


def _prefix(side: Side) -> str:
    return f"policy/{side.name}/"


def enlist(run: Run, seating: Seating | None, options: Agents) -> Roster | None:
    """Give a run and its algorithm the roster of these agents; or take it away, where there are none."""
    extensions = run.algorithm.extensions
    found = dict(extensions.items()).get(KEY)
    roster = found if isinstance(found, Roster) else None
    if seating is None:
        if roster is not None:
            del extensions[KEY]
        return None
    if found is not roster:
        raise ConfigError(f"With several agents, an extension cannot have the key {KEY}.")
    run.roster = extensions[KEY] = roster = roster or Roster()
    roster.join(run, seating, options)
    return roster
