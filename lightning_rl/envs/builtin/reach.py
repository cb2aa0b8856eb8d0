"""A goal task with continuous actions, as numbers or as small pictures."""

from typing import Any, Literal

import gymnasium as gym
import numpy as np

from lightning_rl.config.schema import NonNegative, check_options

View = Literal["state", "pictures", "scene"]
#: A dot's standard deviation.
BLUR = 0.25
SIDE, ZOOM, STEPS = 16, 16, 20
#: The picture reaches past the walls, so that a dot at a wall is whole.
PIXELS = np.linspace(-1 - BLUR, 1 + BLUR, SIDE)


class Reach(gym.Env):
    """A hand has 20 steps to reach a goal in a square. Both are placed at random; the action is a velocity.

    The last step reports the remaining distance as `info["log/final_distance"]`.

    Args:
        view: What the agent observes. `state` is a Gymnasium goal environment with a reward of −1 unless the
            hand is within `tolerance` of the goal. `pictures` has an image of the hand, and one of the hand
            at the goal. `scene` is one image with a red hand and a green goal. In those two, the reward is
            minus the distance.
        speed: The longest move along an axis, in units where the walls are at ±1.
        tolerance: The distance within which the goal counts as reached.
        noise: The standard deviation of the camera's noise in each pixel, where white is 1.
        render_mode: Gymnasium's render mode, which may be `rgb_array`. Default: no rendering.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 8}  # noqa: RUF012

    def __init__(
        self,
        view: View = "state",
        speed: NonNegative = 0.25,
        tolerance: NonNegative = 0.1,
        noise: NonNegative = 0.0,
        render_mode: str | None = None,
    ) -> None:
        check_options(Reach, "data.env_kwargs", locals())
        self.view, self.render_mode = view, render_mode
        self.speed, self.tolerance, self.noise = speed, tolerance, noise
        self.action_space = gym.spaces.Box(-1, 1, (2,), np.float32)
        place = gym.spaces.Box(-1, 1, (2,), np.float32)
        grey, color = (gym.spaces.Box(0, 255, (SIDE, SIDE, channels), np.uint8) for channels in (1, 3))
        self.observation_space = {
            "state": gym.spaces.Dict(observation=place, achieved_goal=place, desired_goal=place),
            "pictures": gym.spaces.Dict(observation=grey, desired_goal=grey),
            "scene": color,
        }[view]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.time = 0
        self.hand, self.goal = self.np_random.uniform(-1, 1, (2, 2)).astype(np.float32)
        if self.view == "pictures":
            self.goal_picture = self._photograph(_dot(self.goal))
        return self._observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.hand = (self.hand + self.speed * np.asarray(action, np.float32).clip(-1, 1)).clip(-1, 1)
        self.time += 1
        distance, over = float(np.linalg.norm(self.hand - self.goal)), self.time >= STEPS
        reward = float(self.compute_reward(self.hand, self.goal, {})) if self.view == "state" else -distance
        return self._observe(), reward, False, over, {"log/final_distance": distance} if over else {}

    def compute_reward(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> np.ndarray:
        return (np.linalg.norm(achieved_goal - desired_goal, axis=-1) <= self.tolerance) - 1.0

    def _observe(self) -> Any:
        if self.view == "state":
            return {
                "observation": self.hand.copy(),
                "achieved_goal": self.hand.copy(),
                "desired_goal": self.goal.copy(),
            }
        if self.view == "pictures":
            return {
                "observation": self._photograph(_dot(self.hand)),
                "desired_goal": self.goal_picture.copy(),
            }
        return self._photograph(self._scene())

    def _photograph(self, image: np.ndarray) -> np.ndarray:
        return _bytes(image + self.np_random.normal(0, self.noise, image.shape) if self.noise else image)

    def _scene(self) -> np.ndarray:
        return np.concatenate([_dot(self.hand), _dot(self.goal), np.zeros((SIDE, SIDE, 1))], -1)

    def render(self) -> Any:
        return _bytes(self._scene()).repeat(ZOOM, 0).repeat(ZOOM, 1)


def _dot(place: np.ndarray) -> np.ndarray:
    across, down = np.exp(-0.5 * ((PIXELS - place[:, None]) / BLUR) ** 2)
    return np.outer(down, across)[..., None]


def _bytes(image: np.ndarray) -> np.ndarray:
    return (255 * image.clip(0, 1)).round().astype(np.uint8)
