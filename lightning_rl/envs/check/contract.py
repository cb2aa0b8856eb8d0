"""Checking one environment against Gymnasium's contract."""

import copy
import re
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any, Literal, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.utils import env_checker, passive_env_checker

from lightning_rl.envs.check.actions import RandomActions
from lightning_rl.envs.reading import (
    FAULTS,
    fault_from,
    find_spaces,
    is_scalar,
    mask_method,
    read_observation,
)
from lightning_rl.envs.rendering import read_frame, render_without_display
from lightning_rl.envs.source import EnvSource
from lightning_rl.errors import ConfigError, LightningRLError
from lightning_rl.spaces import MASK, Layout, label

WALK_STEPS = 1000
REPEATED_STEPS = 20
Level = Literal["error", "warning"]


class Finding(NamedTuple):
    """An error breaks the contract or stops training; a warning costs something less."""

    level: Level
    message: str


def finding(level: Level, error: BaseException, prefix: str = "") -> Finding:
    # Gymnasium's checks speak through assertions. For anything else, the type and the line matter.
    worded = isinstance(error, LightningRLError | AssertionError | gym.error.Error) and str(error)
    return Finding(level, prefix + " ".join((worded or str(fault_from(error))).split()))


class _Player(gym.Wrapper):
    """Steps with random valid actions. Gymnasium's checks would ignore an action mask."""

    def __init__(self, env: gym.Env, use_masks: bool) -> None:
        super().__init__(env)
        self._method = mask_method(env)
        offered = self._method is not None or MASK in env.reset(seed=0)[1]
        self.spaces = find_spaces(env.observation_space, env.action_space, offered, use_masks)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self._actions = RandomActions(self.spaces, seed)
        self._observation, self._info = self.env.reset(seed=seed, options=options)
        return self._observation, self._info

    def step(self, action: object = None) -> Any:
        mask = None
        if self.spaces.masked:
            offered = self._method() if self._method else self._info.get(MASK)
            mask = read_observation(self.spaces, self._observation, offered)[MASK][None]
        parts = [part[0] for part in self._actions.draw(1, mask)]
        result = self.env.step(self.spaces.action.unflatten(parts))
        assert isinstance(result, tuple) and len(result) == 5, (
            "step() must return (observation, reward, terminated, truncated, info)."
        )
        self._observation, self._info = result[0], result[4]
        return result


def _check_observation(env: _Player, observation: Any, when: str) -> None:
    layout: Layout = env.spaces.observation
    read_observation(find_spaces(layout.space, env.action_space, False, False), observation)
    for leaf, part in zip(layout.leaves, map(np.asarray, layout.flatten(observation)), strict=True):
        outside = ~((leaf.low <= part) & (part <= leaf.high) & np.isfinite(part))
        if outside.any():
            low, value, high = (np.ravel(x)[outside.argmax()] for x in (leaf.low, part, leaf.high))
            raise AssertionError(
                f"{when}, {label(leaf.path)} holds {value:g}, outside its space's {low:g} to {high:g}."
            )


def _walk(env: _Player, seconds: float) -> None:
    """Gymnasium looks at one step, and most faults come later."""
    deadline, ended = time.perf_counter() + seconds, True
    env.reset(seed=1)
    for step in range(1, WALK_STEPS + 1):
        if ended:
            _check_observation(env, env.reset()[0], "After reset()")
        observation, reward, terminated, truncated, _ = env.step()
        _check_observation(env, observation, f"At step {step}")
        assert is_scalar(reward) and np.isfinite(reward), f"At step {step}, the reward is {reward!r}."
        ended = terminated or truncated
        if time.perf_counter() > deadline:
            return


def _repeat(env: _Player) -> None:
    def trace() -> Iterator[Any]:
        yield copy.deepcopy(env.reset(seed=2)[0])
        for _ in range(REPEATED_STEPS):
            result = env.step()
            yield copy.deepcopy(result[:4])
            if result[2] or result[3]:
                return

    assert env_checker.data_equivalence(list(trace()), list(trace()), exact=True), (
        "The same seed and actions gave another episode, so runs cannot be repeated. Call "
        "super().reset(seed=seed), and draw only from self.np_random."
    )


def _reset_is_usable(env: gym.Env) -> None:
    result = env.reset(seed=0)
    assert isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict), (
        "reset() must return (observation, info)."
    )


def _first_step(env: _Player) -> None:
    passive_env_checker.env_reset_passive_checker(env, seed=0, options=None)
    passive_env_checker.env_step_passive_checker(env, None)


def check_contract(env: gym.Env, use_masks: bool, seconds: float) -> list[Finding]:
    """Run every check, rather than stopping at the first fault as Gymnasium's `check_env` does."""
    findings: list[Finding] = []

    def run(level: Level, check: Callable[..., Any], *args: object) -> Any:
        with warnings.catch_warnings(record=True, action="always") as caught:
            try:
                outcome = check(*args) or True
            except FAULTS as error:
                findings.append(finding(level, error))
                outcome = None
        for warning in caught:
            if issubclass(warning.category, UserWarning):
                findings.append(Finding("warning", re.sub(r"\x1b\[\d+m|WARN: ", "", str(warning.message))))
        return outcome

    # As functions, since an environment may lack either space.
    run("error", lambda: passive_env_checker.check_observation_space(env.observation_space))
    run("error", lambda: passive_env_checker.check_action_space(env.action_space))
    usable = not any(found.level == "error" for found in findings) and run("error", _reset_is_usable, env)
    if usable and (player := run("error", _Player, env, use_masks)):
        run("error", env_checker.check_reset_options, env)
        # The rest would only repeat what stopped the walk.
        if run("error", _walk, player, seconds):
            run("error", _first_step, player)
            run("warning", _repeat, player)
            run("warning", env_checker.check_returned_data_not_reused, player)
    return list(dict.fromkeys(findings))


def check_rendering(source: EnvSource) -> str | None:
    """Why no video can be recorded; None if one can."""
    render_without_display()
    try:
        with closing(source.rendering("rgb_array").make()) as env:
            env.reset(seed=0)
            read_frame(env.render)
    except FAULTS as error:
        if isinstance(error.__cause__, TypeError):  # It was made without that argument.
            return "its constructor takes no render_mode"
        return str(error) if isinstance(error, ConfigError) else str(fault_from(error))
    return None
