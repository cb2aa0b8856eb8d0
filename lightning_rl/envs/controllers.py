"""Controllers written from the physics, for the presets that record their own data."""

import numpy as np


def swing_up(observation: np.ndarray) -> np.ndarray:
    """For Pendulum-v1: pump in the energy of standing upright, then balance."""
    cos, sin, speed = observation.tolist()
    if cos > 0.85:
        torque = -10 * np.arctan2(sin, cos) - 2 * speed
    else:
        missing = 15 * (1 - cos) - speed**2 / 2
        torque = np.copysign(1, speed) * missing
    return np.clip([torque], -2, 2)
