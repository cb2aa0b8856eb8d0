"""PettingZoo's two interfaces as one: after each step, the agents that have news."""

import abc
import contextlib
import sys
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from lightning_rl.envs.reading import EnvironmentFault
from lightning_rl.errors import ConfigError
from lightning_rl.spaces import MASK

Agent = Hashable


class Turn(NamedTuple):
    """What an agent is told. Unless it has ended, it acts in the next step."""

    agent: Agent
    #: None where an agent that has ended gets no final one.
    observation: Any
    #: All that it has gathered since its last move.
    reward: float
    terminated: bool
    truncated: bool
    info: Mapping[str, Any]
    #: The whole game's state, if that is wanted.
    state: Any

    @property
    def ended(self) -> bool:
        return self.terminated or self.truncated


def is_pettingzoo(env: object) -> bool:
    module = sys.modules.get("pettingzoo")
    return module is not None and isinstance(env, module.AECEnv | module.ParallelEnv)


def open_game(env: Any, with_state: bool) -> "Game":
    turn_based = isinstance(env, sys.modules["pettingzoo"].AECEnv)
    return (TurnBasedGame if turn_based else ParallelGame)(env, with_state)


class Game(abc.ABC):
    turn_based: bool

    def __init__(self, env: Any, with_state: bool) -> None:
        self.env, self.agents = env, list(getattr(env, "possible_agents", ()))
        if not self.agents:
            raise ConfigError(
                "A PettingZoo environment must list its `possible_agents`, and this lists none."
            )
        self.spaces = {
            agent: (env.observation_space(agent), env.action_space(agent)) for agent in self.agents
        }
        self.state_space: gym.Space | None = None
        infos = {turn.agent: turn.info for turn in self.reset(0)}
        #: The agents that act first; and those whose `info` has a mask then.
        self.starters = set(infos)
        infos |= env.infos if self.turn_based else {}
        self.masked = {agent for agent, info in infos.items() if MASK in (info or ())}
        if with_state:
            self._find_state()

    @abc.abstractmethod
    def reset(self, seed: int | None) -> Iterable[Turn]: ...

    @abc.abstractmethod
    def step(self, actions: dict[Agent, Any]) -> Iterable[Turn]: ...

    @abc.abstractmethod
    def _observations(self) -> Mapping[Agent, Any]:
        """Of every agent that has one now."""

    def _find_state(self) -> None:
        self._has_state = False
        if callable(self.env.state):  # PettingZoo's own rock-paper-scissors keeps its moves under that name.
            with contextlib.suppress(NotImplementedError):
                self._last_state, self._has_state = self.env.state(), True
        if self._has_state and (declared := getattr(self.env, "state_space", None)) is not None:
            self.state_space = declared
        else:
            first = self._last_state if self._has_state else self._side_by_side()
            self.state_space = gym.spaces.Box(-np.inf, np.inf, np.shape(first))

    def _state(self) -> Any:
        if self.state_space is None:
            return None
        if not self._has_state:
            return self._side_by_side()
        if self.env.agents:
            self._last_state = self.env.state()
            return self._last_state
        # A time limit bootstraps from the final state, but a game with no agents left need not have one.
        with contextlib.suppress(Exception):
            if np.shape(final := self.env.state()) == np.shape(self._last_state):
                return final
        return self._last_state

    def _side_by_side(self) -> np.ndarray:
        """All agents' observations as one vector, with zeros for the absent."""
        seen = self._observations()
        parts = [
            np.zeros(gym.spaces.flatdim(space))
            if seen.get(agent) is None
            else gym.spaces.flatten(space, seen[agent])
            for agent, (space, _) in self.spaces.items()
        ]
        return np.concatenate(parts).astype(np.float32)  # type: ignore[arg-type]


class ParallelGame(Game):
    turn_based = False

    def reset(self, seed: int | None) -> Iterable[Turn]:
        result = self.env.reset(seed=seed)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise EnvironmentFault("reset() must return (observations, infos)")
        self._ended: set[Agent] = set()
        return self._turns((), result[0], {}, {}, {}, result[1])

    def step(self, actions: dict[Agent, Any]) -> Iterable[Turn]:
        if len(result := self.env.step(actions)) != 5:
            raise EnvironmentFault(
                "step() must return (observations, rewards, terminations, truncations, infos)"
            )
        return self._turns(actions, *result)

    def _turns(self, acted: Any, *news: Mapping[Agent, Any]) -> Iterable[Turn]:
        self._seen, rewards, terminations, truncations, infos = news
        live, state, turns = dict.fromkeys(self.env.agents), self._state(), []
        # One that stays listed after its end is back only once it has been away, or is said to be.
        self._ended = {
            x for x in self._ended if x in live and (terminations.get(x, True) or truncations.get(x))
        }
        for agent in dict.fromkeys([*acted, *live, *rewards]):
            truncated = bool(truncations.get(agent))
            gone = agent in self._ended or (agent not in live and not truncated)
            terminated = gone or bool(terminations.get(agent))
            seen, reward, info = self._seen.get(agent), rewards.get(agent, 0.0), infos.get(agent) or {}
            turns.append(Turn(agent, seen, reward, terminated, truncated, info, state))
        self._ended |= {turn.agent for turn in turns if turn.ended}
        return turns

    def _observations(self) -> Mapping[Agent, Any]:
        return self._seen


class TurnBasedGame(Game):
    turn_based = True

    def reset(self, seed: int | None) -> Iterable[Turn]:
        self.env.reset(seed=seed)
        return self._turns()

    def step(self, actions: dict[Agent, Any]) -> Iterable[Turn]:
        self.env.step(*actions.values())
        return self._turns()

    def _turns(self) -> Iterator[Turn]:
        """An agent that has ended is selected once more, for its last reward, and must then pass.

        Each turn is yielded before that, since the environment may reuse the observation's arrays.
        """
        env, passed = self.env, set[Agent]()
        while env.agents:
            if (agent := env.agent_selection) in passed:
                raise EnvironmentFault(
                    f"it selects {agent} again after its end. Have step(None) call _was_dead_step"
                )
            state = self._state()  # First, since it may observe the others in the same arrays.
            seen, reward, terminated, truncated, info = env.last()
            yield Turn(agent, seen, reward, bool(terminated), bool(truncated), info or {}, state)
            if not (terminated or truncated):
                return
            passed.add(agent)
            env.step(None)

    def _observations(self) -> Mapping[Agent, Any]:
        return {agent: self.env.observe(agent) for agent in self.env.agents}
