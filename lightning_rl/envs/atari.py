"""Atari episodes that can be replayed, though the game is not loaded again for each.

A seeded reset loads the ROM, which takes as long as a hundred steps, only to seed the sticky actions. So an
episode that follows another lets that generator run on, and keeps the emulator's state to start from.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import gymnasium as gym
import numpy as np


class Emulator:
    def __init__(self, game: Any) -> None:
        self._game = game

    @classmethod
    def of(cls, env: gym.Env) -> "Emulator | None":
        module = sys.modules.get("ale_py.env")
        return cls(env.unwrapped) if module and type(env.unwrapped) is module.AtariEnv else None

    def state(self) -> np.ndarray:
        return np.frombuffer(self._game.ale.cloneState(include_rng=True).serialize(), np.uint8)

    def restore(self, state: np.ndarray) -> None:
        self._game.ale.restoreState(sys.modules["ale_py"].ALEState(state.tobytes()))

    @contextmanager
    def kept_loaded(self) -> Iterator[None]:
        """A seed still reaches the wrappers, and the generator that they draw their no-ops from."""
        self._game.load_game = lambda: None
        try:
            yield
        finally:
            del self._game.load_game
