"""A small custom environment: fly a craft to a dock, and arrive slowly. See docs/tutorial.md."""

from typing import Any

import gymnasium as gym
import numpy as np

DOCK_RADIUS = 0.15
DOCK_SPEED = 0.5
SECONDS_PER_STEP = 0.1
PIXELS = 240


class Docking(gym.Env):
    """The craft sees its position and velocity, and fires two thrusters. The dock is at the origin.

    Args:
        wind: A steady push to the right. The thrusters' own reaches 4.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, wind: float = 0.0, render_mode: str | None = None) -> None:
        self.wind, self.render_mode = wind, render_mode
        self.observation_space = gym.spaces.Box(-2, 2, (4,), np.float32)
        self.action_space = gym.spaces.Box(-1, 1, (2,), np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        # All chance comes from `np_random`, so a run can be repeated and resumed exactly.
        angle = self.np_random.uniform(0, 2 * np.pi)
        self.position = self.np_random.uniform(0.8, 1.6) * np.array([np.cos(angle), np.sin(angle)])
        self.velocity = np.zeros(2)
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        push = 4 * action + np.array([self.wind, 0]) - 2 * self.velocity
        self.velocity = (self.velocity + SECONDS_PER_STEP * push).clip(-2, 2)
        self.position = (self.position + SECONDS_PER_STEP * self.velocity).clip(-2, 2)
        distance, speed = float(np.hypot(*self.position)), float(np.hypot(*self.velocity))
        docked = distance < DOCK_RADIUS and speed < DOCK_SPEED
        reward = 10.0 if docked else -SECONDS_PER_STEP * distance
        # `log/…` values and end reasons become MLflow metrics.
        info = {"log/speed": speed} | ({"end_reason": "docked"} if docked else {})
        return self._observe(), reward, docked, False, info

    def _observe(self) -> np.ndarray:
        return np.concatenate([self.position, self.velocity], dtype=np.float32)

    def render(self) -> Any:
        x, y = np.meshgrid(np.linspace(-2, 2, PIXELS), np.linspace(2, -2, PIXELS))
        frame = np.full((PIXELS, PIXELS, 3), (16, 24, 48), np.uint8)
        frame[np.hypot(x, y) < DOCK_RADIUS] = (60, 180, 110)
        frame[np.hypot(x - self.position[0], y - self.position[1]) < 0.07] = (255, 200, 70)
        return frame


gym.register("Docking-v0", f"{__name__}:Docking", max_episode_steps=60)
