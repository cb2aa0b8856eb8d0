"""A MiniGrid maze for exploration."""

import functools
from typing import Any

import gymnasium as gym
import numpy as np
from minigrid.core.constants import COLOR_NAMES
from minigrid.core.grid import Grid
from minigrid.core.mission import MissionSpace
from minigrid.core.world_object import Floor, Goal, Wall
from minigrid.minigrid_env import MiniGridEnv

#: The share of a room's floor that has another colour than the room's own.
SPECKLE = 0.25


def _mission() -> str:
    return "explore"


@functools.lru_cache(8)
def _views(*maze: Any) -> dict[tuple[int, ...], dict[str, Any]]:
    """Shared by the copies of one maze."""
    return {}


class Rooms(MiniGridEnv):
    """A MiniGrid maze: a square of rooms with one route between any two. It needs the `minigrid` extra.

    Colours make each place look different. The actions are turning left, turning right and moving forward.

    Args:
        rooms: The number of rooms along each side.
        room_size: The number of cells along a room's side.
        layout: The seed of the doorways and colours, which are the same in every episode.
        goal: Put a goal in a room that is this many doorways from the first. Default: no goal, and so no
            reward.
        random_start: Start each episode at a random place, instead of in the top left corner.
        max_steps: The number of steps after which an episode is truncated.
        agent_view_size: The number of cells along a side of the agent's view.
        kwargs: Further arguments of `MiniGridEnv`, such as `render_mode`.
    """

    def __init__(
        self,
        rooms: int = 4,
        room_size: int = 4,
        layout: int = 0,
        goal: int | None = None,
        random_start: bool = False,
        max_steps: int = 256,
        agent_view_size: int = 5,
        **kwargs: Any,
    ) -> None:
        if rooms < 1 or room_size < 2:
            raise ValueError(f"it needs rooms ≥ 1 and room_size ≥ 2, not {rooms} and {room_size}")
        self._stride, self._random_start = room_size + 1, random_start
        kwargs |= {"max_steps": max_steps, "agent_view_size": agent_view_size}
        super().__init__(MissionSpace(_mission), rooms * self._stride + 1, **kwargs)
        self.action_space = gym.spaces.Discrete(3)
        rng = np.random.default_rng(layout)
        self._paint(rooms, rng)
        depths = self._dig(rooms, rng)
        if goal is not None:
            if goal not in depths.values():
                raise ValueError(f"goal must be from 0 to {max(depths.values())}, not {goal}")
            room = next(room for room, depth in depths.items() if depth == goal)
            x, y = (index * self._stride + self._stride // 2 + 1 for index in room)
            self.grid.set(x, y, Goal())
        self._views = _views(self.grid.encode().tobytes(), self.agent_view_size, self.see_through_walls)

    def _paint(self, rooms: int, rng: np.random.Generator) -> None:
        self.grid = Grid(self.width, self.height)
        floors = rng.choice(COLOR_NAMES, (rooms, rooms))
        for x, y in np.ndindex(self.width, self.height):
            color = str(rng.choice(COLOR_NAMES))
            if x % self._stride and y % self._stride:
                own = str(floors[x // self._stride, y // self._stride])
                self.grid.set(x, y, Floor(color if rng.random() < SPECKLE else own))
            else:
                self.grid.set(x, y, Wall(color))

    def _dig(self, rooms: int, rng: np.random.Generator) -> dict[tuple[int, int], int]:
        """Open doorways along a depth-first walk. Returns each room's doorways from the first."""
        depths, trail = {(0, 0): 0}, [(0, 0)]
        while trail:
            x, y = trail[-1]
            around = [(x + 1, y), (x, y + 1), (x - 1, y), (x, y - 1)]
            closed = [room for room in around if room not in depths and 0 <= min(room) <= max(room) < rooms]
            if not closed:
                trail.pop()
                continue
            room, along = closed[rng.integers(len(closed))], int(rng.integers(1, self._stride))
            across, down = (
                max(a, b) * self._stride + along * (a == b) for a, b in zip((x, y), room, strict=True)
            )
            self.grid.set(across, down, None)
            depths[room] = len(trail)
            trail.append(room)
        return depths

    def _gen_grid(self, width: int, height: int) -> None:
        self.agent_pos, self.agent_dir = (1, 1), 0
        while self._random_start:
            *cell, self.agent_dir = self.np_random.integers([width, height, 4]).tolist()
            if isinstance(self.grid.get(*cell), Floor):
                self.agent_pos = tuple(cell)
                break

    def gen_obs(self) -> dict[str, Any]:
        """Nothing in the maze moves, so each view is worked out once, which is most of a step's cost."""
        place = (*self.agent_pos, self.agent_dir)
        if place not in self._views:
            self._views[place] = super().gen_obs()
        view = self._views[place]
        return view | {"image": view["image"].copy()}
