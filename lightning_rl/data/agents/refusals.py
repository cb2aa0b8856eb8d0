"""What does not work with several agents, by name."""

from typing import Any

from lightning_rl.core.algorithm import Algorithm
from lightning_rl.data.agents.roster import Roster
from lightning_rl.envs.agents.options import Agents
from lightning_rl.envs.agents.seating import Seating
from lightning_rl.errors import ConfigError, notice_once, one_agent_only


def check_agents(algorithm: Algorithm, seating: Seating, agents: Agents, options: dict[str, Any]) -> None:
    replay, name = algorithm.needs.replay, type(algorithm).__name__
    if options["prefill"] is not None:
        raise one_agent_only("--data.prefill")
    if options["single_instance"] and agents.self_play and agents.rating_games:
        raise ConfigError(
            "--data.single_instance leaves nowhere to rate snapshots. Pass --agents.rating_games 0."
        )
    if replay is not None and len(seating.learners) > 1:
        raise ConfigError(
            f"{name} learns from replay, so it can learn only one policy, and these agents have "
            f"{', '.join(side.name for side in seating.learners)}. Use PPO, or make all but one fixed with "
            "--agents.policies."
        )
    # While an agent waits for its turn, its stream in a replay of transitions has a gap.
    if replay is not None and not replay.length and seating.turn_based:
        if algorithm.frame_stack > 1:
            raise ConfigError(f"{name}'s replay cannot stack frames in a turn-based game. Use PPO.")
        if replay.n_step > 1:
            notice_once(
                "In a turn-based game, an n-step sum may stop at the end of a round. With a larger "
                "--data.rollout_steps, fewer do."
            )


def check_extensions(algorithm: Algorithm, seating: Seating) -> None:
    """After the callbacks' `setup`, in which they add theirs."""
    for extension in algorithm.extensions.values():
        if isinstance(extension, Roster):
            continue
        if type(extension).__module__.startswith("lightning_rl."):
            raise one_agent_only(f"The extension {extension.name}")
        if len(seating.learners) > 1:
            raise ConfigError(
                f"The extension {extension.name} would extend only one of the learning policies."
            )
