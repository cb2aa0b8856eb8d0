"""The Gymnasium environment that stands for a game. One of its steps is one of the game's."""

import math
import random
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from lightning_rl.envs.agents.games import Agent, Game, Turn
from lightning_rl.envs.agents.seating import (
    ACTS,
    CENTRAL_STATE,
    CLOSES,
    COLUMNS,
    FIRST,
    Seating,
    Side,
)
from lightning_rl.envs.infos import RETURN_OF, Patterns, keep_reports
from lightning_rl.envs.making import first_use, release, returned_twice
from lightning_rl.envs.reading import (
    END_REASON,
    LATE_MASK,
    Arrays,
    EnvironmentFault,
    check_values,
    has_options,
    read_observation,
)
from lightning_rl.envs.seeding import SEATS, derive_seed
from lightning_rl.spaces import MASK, Spaces


class JointEnv(gym.Env):
    """Its reward adds up to the mean return of the learning agents, and `info` has each side's.

    A seat keeps showing what it last acted on until its move is closed. So a step that closes a move has the
    move's observation before it, and the successor after it.
    """

    def __init__(self, game: Game, seating: Seating, info_keys: Patterns = ()) -> None:
        if not first_use(game.env.unwrapped):
            raise returned_twice()
        self.game, self.seating, self._info_keys = game, seating, info_keys
        self.observation_space, self.action_space = seating.joint_spaces()
        self.metadata = dict(getattr(game.env, "metadata", {}))
        self.render_mode = getattr(game.env, "render_mode", None)
        #: For `seed_spaces`.
        self.agents_spaces = [space for pair in game.spaces.values() for space in pair]
        self._status = np.zeros((seating.size, len(COLUMNS)), np.float32)
        self._of_state = {
            side.name: Spaces(side.spaces.observation.only([CENTRAL_STATE]), side.own.action)
            for side in seating.sides
            if side.spaces is not side.own
        }

    def reset(self, *, seed: int | None = None, options: object = None) -> tuple[Any, dict[str, Any]]:
        self._take_seats(seed)
        self._status[:], self._seen = 0, {side.name: _blank(side) for side in self.seating.sides}
        self._acting, self._waiting = list[Agent](), set[Agent]()
        self._returns: dict[str, dict[Agent, float]] = {side.name: {} for side in self.seating.sides}
        self._reported: dict[str | None, float] = defaultdict(float)
        self._read(self.game.reset(seed))
        if not self._acting:
            raise EnvironmentFault("no agent acts after reset(). List the live ones in `agents`")
        return self._observation(), {}

    def _take_seats(self, seed: int | None) -> None:
        """Each agent's side, its place there, and its row of the status."""
        self._seats: dict[Agent, tuple[Side, int, int]] = {}
        for side in self.seating.sides:
            free = [agent for agent in side.agents if agent not in self._seats]
            chosen = free
            if len(free) > side.size:  # Not by the game's own seed, with which it may choose who starts.
                chosen = random.Random(derive_seed(seed or 0, SEATS)).sample(free, side.size)
            start = self.seating.seats[side.name].start
            self._seats |= {agent: (side, place, start + place) for place, agent in enumerate(chosen)}

    def step(self, action: Sequence[np.ndarray]) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        moves = {agent: self._move_of(agent, action) for agent in self._acting}
        self._waiting.update(self._acting)
        self._acting, self._status[:, ACTS], self._status[:, CLOSES:] = [], 0, 0
        info, timed_out = self._read(self.game.step(moves))
        if (over := not self._acting) and self._waiting:
            raise EnvironmentFault(
                f"it dropped {min(map(str, self._waiting))} without a last turn, in which an agent sees its "
                "final reward. Keep an agent in `agents` until its step(None)"
            )
        for side in self.seating.sides:
            info[RETURN_OF + side.name] = self._gain(side.name, [side])
        reward = self._gain(None, self.seating.learners)
        return self._observation(), reward, over and not timed_out, over and timed_out, info

    def _move_of(self, agent: Agent, action: Sequence[np.ndarray]) -> Any:
        side, place, _ = self._seats[agent]
        layout = side.own.action
        parts = zip(layout.leaves, action[self.seating.leaves[side.name]], strict=True)
        return layout.unflatten([x[place] if leaf.kind == "discrete" else x[place, ...] for leaf, x in parts])

    def _gain(self, key: str | None, sides: Sequence[Side]) -> float:
        """The change in the mean return of the agents that have taken part so far."""
        returns = [total for side in sides for total in self._returns[side.name].values()]
        before, self._reported[key] = self._reported[key], sum(returns) / max(len(returns), 1)
        return self._reported[key] - before

    def _read(self, turns: Iterable[Turn]) -> tuple[dict[str, Any], bool]:
        """What the learners' infos report, as means; and whether any agent was truncated."""
        reports, timed_out = defaultdict[str, list[Any]](list), False
        for turn in turns:
            if turn.agent not in self._seats:
                raise EnvironmentFault(f"{turn.agent} is not among its possible_agents")
            self._take_in(turn)
            timed_out |= turn.truncated and not turn.terminated
            if turn.info and self._seats[turn.agent][0].role == "learner":
                keep_reports(turn.info, kept := dict[str, Any](), self._info_keys)
                for key, value in kept.items():
                    reports[key].append(value)
        return {k: x[0] if k == END_REASON else statistics.fmean(x) for k, x in reports.items()}, timed_out

    def _take_in(self, turn: Turn) -> None:
        agent, reward = turn.agent, float(np.asarray(turn.reward).item())
        (side, place, row), moved = self._seats[agent], agent in self._waiting
        if not math.isfinite(reward):
            raise EnvironmentFault(f"the reward of {agent} is {reward}")
        returns = self._returns[side.name]
        if reward or not turn.ended:
            returns[agent] = returns.get(agent, 0.0) + reward
        if moved:
            self._waiting.remove(agent)
            self._status[row, CLOSES:] = 1, reward, turn.terminated, turn.truncated
        if not turn.ended:
            self._acting.append(agent)
            self._status[row, ACTS], self._status[row, FIRST] = 1, not moved
        elif not moved or turn.observation is None:
            return  # After a time limit, the last observation is then the best guess at the final one.
        for name, array in self._arrays(side, turn).items():
            self._seen[side.name][name][place] = array

    def _arrays(self, side: Side, turn: Turn) -> Arrays:
        own, mask = side.own, turn.info.get(MASK)
        if turn.observation is None:
            raise EnvironmentFault(f"{turn.agent} must act, and has no observation")
        if mask is not None and own.expects_no_mask:
            raise EnvironmentFault(f"for {turn.agent}, {LATE_MASK}")
        allowed = np.ones(sum(own.choices), bool) if mask is None and own.masked else mask
        try:
            arrays = read_observation(own, turn.observation, allowed)
            if (of_state := self._of_state.get(side.name)) is not None:
                arrays |= read_observation(of_state, {CENTRAL_STATE: turn.state})
        except EnvironmentFault as error:
            raise EnvironmentFault(f"for {turn.agent}, {error}") from None
        check_values(side.spaces, {name: array[None] for name, array in arrays.items()}, str(turn.agent))
        if own.masked and not turn.ended and not has_options(own, arrays[MASK][None]).all():
            raise EnvironmentFault(f"the action mask of {turn.agent} allows nothing, and it must act")
        return arrays

    def _observation(self) -> tuple[np.ndarray, ...]:
        return self._status, *(array for arrays in self._seen.values() for array in arrays.values())

    def render(self) -> Any:
        return self.game.env.render()

    def close(self) -> None:
        release(self.game.env.unwrapped)
        self.game.env.close()


def _blank(side: Side) -> Arrays:
    """For the seats that are still empty: values that any policy can read."""
    lows = {leaf.name: leaf.low for leaf in side.spaces.inputs if leaf.kind == "discrete"} | {MASK: True}
    return {
        name: np.full((side.size, *shape), lows.get(name, 0), dtype)
        for name, (shape, dtype) in side.spaces.fields.items()
    }
