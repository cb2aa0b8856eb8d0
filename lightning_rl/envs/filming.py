"""The form of a run's environment that videos are made in."""

from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import load_env_creator
from gymnasium.vector import VectorEnv, VectorObservationWrapper

from lightning_rl.envs import making
from lightning_rl.envs.source import EnvSource


class ShowAtariFrames(VectorObservationWrapper):
    """ALE's vector form cannot render, so the newest frame that the agent sees stands in."""

    def __init__(self, env: VectorEnv, frameskip: int) -> None:
        super().__init__(env)
        self.metadata = env.metadata | {"render_fps": 60 / frameskip}

    def observations(self, observations: Any) -> Any:
        self._frames: np.ndarray = observations[:, -1].copy()
        return observations

    def render(self) -> Any:
        return tuple(self._frames)


def for_filming(source: EnvSource) -> EnvSource:
    """A vector form is kept if it can show frames, since its arguments, wrappers and spaces are its own."""
    single = source.rendering("rgb_array")
    if source.vectorization == "envpool":
        return replace(single, vectorization="envpool")
    if source.vectorization != "native" or not isinstance(name := making.resolve(source.env), str):
        return single
    creator: Any = gym.spec(name).vector_entry_point
    if str(creator).startswith("ale_py."):
        show = {ShowAtariFrames: {"frameskip": source.env_kwargs.get("frameskip", 4)}}
        return replace(source, wrappers=[show, *source.wrappers])
    creator = load_env_creator(creator) if isinstance(creator, str) else creator
    modes = getattr(creator, "metadata", {}).get("render_modes", ())
    renders = "rgb_array" in modes or (creator is not None and making.accepts(creator, "render_mode"))
    return replace(single, vectorization="native") if renders else single
