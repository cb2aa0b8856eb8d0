"""Writing rendered frames as a GIF or an MP4."""

import importlib.util
import math
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np

from lightning_rl.errors import ConfigError, missing_extra
from lightning_rl.runs.folder import replacing

MAX_FPS = 25
MAX_WIDTH = 480
# A GIF is built in memory.
MAX_FRAMES = 1500


def render_without_display() -> None:
    """MuJoCo's default renderer needs a window."""
    if sys.platform == "linux" and not os.environ.get("DISPLAY"):
        os.environ.setdefault("MUJOCO_GL", "egl")


class Video:
    """Keeps frames at no more than 25 a second and 480 pixels across, up to a minute of them."""

    def __init__(self, path: Path, fps: float) -> None:
        if path.suffix.lower() not in (".gif", ".mp4"):
            raise ConfigError(f"A video's name must end in .gif or .mp4, unlike {path}.")
        if path.suffix.lower() == ".mp4" and importlib.util.find_spec("imageio_ffmpeg") is None:
            raise missing_extra("Writing MP4", "video")
        self.path, self._every = path, math.ceil(fps / MAX_FPS)
        self._fps, self._seen = fps / self._every, 0
        self.frames: list[np.ndarray] = []

    def add(self, render: Any) -> None:
        """Offer one step; `render` is called only if its frame is kept."""
        self._seen += 1
        if (self._seen - 1) % self._every or len(self.frames) >= MAX_FRAMES:
            return
        from PIL import Image

        frame = render()
        if np.ndim(frame) not in (2, 3):
            raise ConfigError("The environment's render() gave no image with render_mode rgb_array.")
        image = Image.fromarray(np.asarray(frame, np.uint8)).convert("RGB")
        self.frames.append(np.asarray(image.reduce(math.ceil(image.width / MAX_WIDTH))))

    def write(self) -> None:
        import imageio.v3 as imageio

        suffix = self.path.suffix.lower()
        options: dict[str, Any] = {"duration": 1000 / self._fps, "loop": 0} if suffix == ".gif" else {"fps": self._fps}
        height, width = self.frames[0].shape[:2]
        # H.264 wants sides that are multiples of 16, and imageio would resize with a warning.
        padding = ((0, -height % 16), (0, -width % 16), (0, 0)) if suffix == ".mp4" else 0
        frames = [np.pad(frame, padding, "edge") for frame in self.frames]
        with replacing(self.path) as file:
            file.write(imageio.imwrite("<bytes>", frames, extension=suffix, **options))
