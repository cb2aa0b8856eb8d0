"""The policies that do not learn, and the teams that they are part of."""

from collections.abc import Callable
from typing import Any

from lightning_rl.core.policy import Policy
from lightning_rl.envs.agents.options import RANDOM, Agents, Player
from lightning_rl.envs.agents.seating import Seating, Side
from lightning_rl.errors import ConfigError
from lightning_rl.policies.behaviour import Behaviour, BehaviourPolicy
from lightning_rl.policies.opponents import Opponents
from lightning_rl.policies.team import Team
from lightning_rl.runs.loading import build_policy, load_checkpoint, one_policy, policy_of


class FixedPlayers:
    """`frozen` keeps each run's policy as it was first read, so that a checkpoint needs no other run.

    `trust_code` prevails over a player's own, which a checkpoint may hold.
    """

    def __init__(
        self, frozen: dict[str, Any], tracking_uri: str | None = None, trust_code: bool | None = None
    ) -> None:
        self.frozen, self._tracking_uri, self._trust_code = frozen, tracking_uri, trust_code

    def policy(self, player: Player, side: Side) -> Policy:
        chosen = self._of_run(player, player.run, side) if player.run else player.function or RANDOM
        try:
            return BehaviourPolicy(
                side.own, Behaviour(chosen, epsilon=player.epsilon, sampled=player.sampled)
            )
        except ConfigError as error:
            raise ConfigError(f"{player.name} cannot play {side.agents[0]}. {error}") from error

    def _of_run(self, player: Player, run: str, side: Side) -> Policy:
        if (key := repr((run, player.checkpoint, player.agent, side.name))) not in self.frozen:
            saved = load_checkpoint(run, player.checkpoint, self._tracking_uri)
            self.frozen[key] = one_policy(saved, player.agent or policy_of(saved, map(str, side.agents)))
        return build_policy(
            self.frozen[key], player.trust_code if self._trust_code is None else self._trust_code
        )

    def team(
        self,
        seating: Seating,
        options: Agents,
        learner: Callable[[Side], Policy],
        pool: Opponents | None = None,
    ) -> Team:
        """In self-play it meets the `pool`, or else the fixed opponents."""
        players: dict[str, Policy] = {}
        for side in seating.sides:
            if side.role == "learner":
                players[side.name] = learner(side)
            elif side.player is not None:
                players[side.name] = self.policy(side.player, side)
            elif pool is not None:
                players[side.name] = pool
            else:
                fixed = {player.name: self.policy(player, side) for player in options.fixed_opponents()}
                players[side.name] = Opponents(side.own, fixed)
        return Team(seating, players)
