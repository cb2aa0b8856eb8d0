"""Writing rendered frames as a GIF or an MP4."""

import importlib.util
import math
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import numpy as np

from lightning_rl.envs.rendering import read_frame
from lightning_rl.errors import ConfigError, missing_extra, notices
from lightning_rl.runs.folder import replacing


def check_video_path(path: Path) -> Path:
    if path.suffix.lower() not in (".gif", ".mp4") or path.is_dir():
        raise ConfigError(f"A video must be a file ending in .gif or .mp4, unlike {path}.")
    if path.suffix.lower() == ".mp4" and importlib.util.find_spec("imageio_ffmpeg") is None:
        raise missing_extra("Writing MP4", "video")
    return path


class _Gif:
    """Built in memory, and so kept small and short."""

    max_fps, max_width, max_frames = 25, 480, 1500.0

    def __init__(self, fps: float) -> None:
        self.fps, self.frames = fps, list[np.ndarray]()

    def add(self, frame: np.ndarray) -> None:
        self.frames.append(frame)

    def save(self, file: IO[bytes]) -> None:
        import imageio.v3 as imageio

        file.write(
            imageio.imwrite("<bytes>", self.frames, extension=".gif", duration=1000 / self.fps, loop=0)
        )


class _Mp4:
    """Streamed to ffmpeg, so it can have any length."""

    max_fps, max_width, max_frames = 60, 1920, math.inf

    def __init__(self, fps: float) -> None:
        self.fps, self.scratch = fps, tempfile.TemporaryDirectory()
        self.path = Path(self.scratch.name, "video.mp4")
        self.encoder: Any = None

    def add(self, frame: np.ndarray) -> None:
        import imageio_ffmpeg

        # The H.264 that browsers play needs even sides.
        frame = np.pad(frame, ((0, frame.shape[0] % 2), (0, frame.shape[1] % 2), (0, 0)), "edge")
        if self.encoder is None:
            self.encoder = imageio_ffmpeg.write_frames(
                str(self.path),
                frame.shape[1::-1],
                fps=self.fps,
                codec="libx264",
                macro_block_size=2,
                output_params=["-movflags", "+faststart"],
            )
            self.encoder.send(None)
        self.encoder.send(frame)

    def save(self, file: IO[bytes]) -> None:
        self.encoder.close()
        with self.scratch, self.path.open("rb") as encoded:
            shutil.copyfileobj(encoded, file)


class Video:
    """Plays at the environment's own pace, skipping frames beyond the format's rate."""

    def __init__(self, path: Path, fps: float) -> None:
        self.path = check_video_path(path)
        kind = _Gif if path.suffix.lower() == ".gif" else _Mp4
        self._every = math.ceil(fps / kind.max_fps)
        self._format, self._seen = kind(fps / self._every), 0
        self._size: tuple[int, int] | None = None

    def add(self, render: Callable[[], Any]) -> None:
        """Offer one step; `render` is called only if its frame is kept."""
        index, skipped = divmod(self._seen, self._every)
        self._seen += 1
        if skipped or index >= self._format.max_frames:
            return
        from PIL import Image

        image = Image.fromarray(read_frame(render)).convert("RGB")
        image = image.reduce(math.ceil(image.width / self._format.max_width))
        self._size = self._size or image.size
        self._format.add(np.asarray(image if image.size == self._size else image.resize(self._size)))

    def write(self) -> None:
        try:
            with replacing(self.path) as file:
                self._format.save(file)
        except OSError as error:
            raise ConfigError(f"Cannot write {self.path}: {error.strerror}.") from error
        if self._seen > self._every * self._format.max_frames:
            notices.warning(
                f"{self.path} ends after {self._format.max_frames:,.0f} frames; an MP4 has no limit."
            )
