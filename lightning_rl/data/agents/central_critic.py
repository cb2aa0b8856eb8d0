"""A critic that reads the game's state, through the observation groups that any critic may have."""

from dataclasses import replace
from typing import Any

from lightning_rl.core.algorithm import Algorithm
from lightning_rl.core.groups import Groups
from lightning_rl.core.policy import Policy
from lightning_rl.envs.agents.seating import CENTRAL_STATE, Side
from lightning_rl.errors import ConfigError
from lightning_rl.spaces import Layout


def read_central_state(learner: Algorithm, side: Side) -> None:
    """Keep it from the actor, and add it to whatever the critic reads."""
    if "critic_obs" not in learner.group_options:
        raise ConfigError(
            f"--agents.central_critic needs a critic with inputs of its own, and {type(learner).__name__} "
            "has none. Use PPO or SAC."
        )
    actor, critic = learner.asked_groups.or_usual(side.own, learner.group_options)
    if CENTRAL_STATE in (actor or ()):
        raise ConfigError(f"--model.actor_obs cannot name {CENTRAL_STATE}, which no agent has when it acts.")
    own = [key for key in side.spaces.keys if key != CENTRAL_STATE]
    learner.asked_groups = Groups(actor or own, critic and list(dict.fromkeys([*critic, CENTRAL_STATE])))


def describe_alone(policy: Policy, side: Side) -> dict[str, Any]:
    """The policy that takes the same weights, and an agent's own observation as the environment gives it."""
    description = policy.describe()
    if side.spaces is side.own:
        return description
    read = {leaf.name: leaf.channels for leaf in policy.spaces.observation.leaves}
    own = side.own.observation
    layout = Layout(own.space, {leaf.path: read[leaf.name] for leaf in own.leaves})
    description["spaces"] = replace(side.own, observation=layout).describe()
    if not side.own.keys:
        description["options"] = _without_keys(description["options"])
        if arguments := description.get("arguments"):
            description["arguments"] = arguments | {"kwargs": _without_keys(arguments["kwargs"])}
    return description


def _without_keys(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name != "actor_obs"}
