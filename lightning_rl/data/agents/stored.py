"""The team of a stored run."""

from contextlib import closing
from typing import Any

from lightning_rl.core.policy import Policy
from lightning_rl.data.agents.players import FixedPlayers
from lightning_rl.envs.agents.joint import JointEnv
from lightning_rl.envs.agents.seating import Side
from lightning_rl.envs.source import EnvSource
from lightning_rl.errors import ConfigError
from lightning_rl.policies.team import Team
from lightning_rl.runs.loading import build_policy, learned_policies, policy_of


def stored_team(saved: dict[str, Any], source: EnvSource, trust_code: bool, tracking_uri: str | None) -> Team:
    """The environment may have other numbers of agents than in training, if their spaces are the same."""
    with closing(source.make()) as env:
        if not isinstance(env, JointEnv):
            raise ConfigError(f"This run has several agents, and {source.name} is no PettingZoo environment.")
        seating = env.seating

    def learner(side: Side) -> Policy:
        agent = side.name if side.name in learned_policies(saved) else policy_of(saved, map(str, side.agents))
        policy = build_policy(saved, trust_code, agent=agent)
        return policy.copy_for(side.own.like(policy.spaces), str(side.agents[0]))

    fixed = FixedPlayers(dict(saved["agents"]["frozen"]), tracking_uri, trust_code)
    return fixed.team(seating, source.agents, learner)
