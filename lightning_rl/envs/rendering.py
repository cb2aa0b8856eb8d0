"""Getting frames from an environment."""

import ctypes.util
import os
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from lightning_rl.errors import ConfigError


def render_without_display() -> None:
    """Steer pygame and MuJoCo away from the window and the sound card that they look for by default."""
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    if sys.platform != "linux" or os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"):
        return
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    if "MUJOCO_GL" not in os.environ:  # EGL can use a GPU, and OSMesa cannot.
        only_osmesa = not ctypes.util.find_library("EGL") and ctypes.util.find_library("OSMesa")
        os.environ["MUJOCO_GL"] = "osmesa" if only_osmesa else "egl"


def read_frame(render: Callable[[], Any]) -> np.ndarray:
    """What `render` gives, if that is an image."""
    try:
        frame = render()
    except ConfigError:
        raise
    except Exception as error:
        hint = (
            " With no display, MuJoCo needs EGL (apt-get install libegl1 libgl1-mesa-dri) or OSMesa "
            "(libosmesa6, and MUJOCO_GL=osmesa)."
        ) * ("mujoco" in sys.modules)
        raise ConfigError(
            f"The environment's render() raised {type(error).__name__}: {error}.{hint}"
        ) from error
    if not (np.ndim(frame) == 2 or (np.ndim(frame) == 3 and np.shape(frame)[2] in (3, 4))):
        raise ConfigError("The environment's render() gave no image with render_mode rgb_array.")
    return np.asarray(frame, np.uint8)
