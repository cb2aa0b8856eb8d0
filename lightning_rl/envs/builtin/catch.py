"""A pixel task that a CPU learns in minutes."""

from typing import Any

import gymnasium as gym
import numpy as np

from lightning_rl.errors import ConfigError

#: In pixels: the picture's side, the width of the ball and of the paddle, and one move.
SIDE, WIDTH, MOVE = 16, 4, 2
#: The places across, and the steps of a drop.
PLACES = (SIDE - WIDTH) // MOVE + 1
ZOOM = 16
BALL_COLOR, PADDLE_COLOR = (255, 255, 0), (0, 160, 255)


class Catch(gym.Env):
    """A paddle must catch a ball that falls diagonally and bounces off the walls, in a 16 × 16 image.

    Each catch has a reward of 1. The actions are left, stay and right. One frame does not show which way the
    ball is going. It comes back in at the top on the same course, so the future follows from two frames and
    the actions.

    Args:
        drops: The number of times that the ball falls in an episode.
        render_mode: Gymnasium's render mode, which may be `rgb_array`. Default: no rendering.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 8}  # noqa: RUF012
    observation_space = gym.spaces.Box(0, 255, (SIDE, SIDE, 3), np.uint8)
    action_space = gym.spaces.Discrete(3)

    def __init__(self, drops: int = 6, render_mode: str | None = None) -> None:
        if not isinstance(drops, int) or drops < 1:
            raise ConfigError(f"Catch's drops must be a whole number of at least 1, but is {drops}.")
        self.drops, self.render_mode = drops, render_mode

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.time = 0
        self.ball = int(self.np_random.integers(PLACES))
        self.direction = int(self.np_random.choice([-1, 1]))
        self.paddle = int(self.np_random.integers(PLACES))
        return self._draw(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self.paddle = min(max(self.paddle + int(action) - 1, 0), PLACES - 1)
        if not 0 <= self.ball + self.direction < PLACES:
            self.direction = -self.direction
        self.ball += self.direction
        self.time += 1
        caught = self.time % PLACES == PLACES - 1 and abs(self.ball - self.paddle) * MOVE < WIDTH
        return self._draw(), float(caught), False, self.time >= self.drops * PLACES - 1, {}

    def _draw(self) -> np.ndarray:
        image = np.zeros((SIDE, SIDE, 3), np.uint8)
        top, ball, paddle = (MOVE * place for place in (self.time % PLACES, self.ball, self.paddle))
        image[top : top + WIDTH, ball : ball + WIDTH] = BALL_COLOR
        image[-MOVE:, paddle : paddle + WIDTH] = PADDLE_COLOR
        return image

    def render(self) -> Any:
        return self._draw().repeat(ZOOM, 0).repeat(ZOOM, 1)
