"""One environment as the loop needs it: flat observations, action repeat and restorable episodes."""

import contextlib
import copy
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

import gymnasium as gym
import numpy as np

from lightning_rl.backend.pulse import PULSE
from lightning_rl.envs.atari import Emulator
from lightning_rl.envs.infos import Patterns, keep_reports
from lightning_rl.envs.making import first_use, release, returned_twice
from lightning_rl.envs.positions import COLUMNS, POSITION, minigrid_of
from lightning_rl.envs.reading import (
    FAULTS,
    LATE_MASK,
    EnvironmentFault,
    fault_from,
    mask_method,
    read_observation,
)
from lightning_rl.envs.scores import ScoreKeeper
from lightning_rl.envs.seeding import GLOBALS, SEEDS, derive_seed, seed_globals, seed_spaces
from lightning_rl.envs.tasks import TASK, Task, TaskMix
from lightning_rl.envs.variants import ShowTask, Variants
from lightning_rl.spaces import MASK, Layout, Spaces

# Bounds the memory and the resume time of an episode that never ends.
MAX_RECORDED_STEPS = 100_000

#: A task's place in the mix, and its arguments.
DescribedTask = tuple[int, dict[str, Any]]


class RestorableEnv(gym.Env):
    """Seeds every episode and records its actions, so that replaying them restores the simulator.

    Pickling is no substitute: MuJoCo and Atari environments silently come back in another state.
    """

    def __init__(
        self,
        env: gym.Env,
        spaces: Spaces,
        action_repeat: int = 1,
        time_limit: int | None = None,
        time_limit_jitter: float = 0.0,
        raw_returns: bool | None = None,
        own_process: bool = False,
        make_task: Callable[[Task], gym.Env] | None = None,
        mix: TaskMix | None = None,
        info_keys: Patterns = (),
    ) -> None:
        if not first_use(env.unwrapped):
            raise returned_twice()
        self.env, self.spaces = env, spaces
        self._own, self._variants = env, Variants(env, make_task)
        self._mix, self._abandoned = mix, False
        #: The running episode's task, and its place in the mix.
        self._task: tuple[int, Task] | None = None
        self._raw_returns, self._own_process, self._info_keys = raw_returns, own_process, info_keys
        self.action_repeat, self.time_limit, self.jitter = action_repeat, time_limit, time_limit_jitter
        self.metadata, self.render_mode = dict(env.metadata), env.render_mode
        self.action_space = env.action_space
        # Only shapes and types matter here: the vector environment allocates its arrays from them.
        self.observation_space = gym.spaces.Tuple(
            gym.spaces.Box(0, 1, shape, dtype.type) for shape, dtype in spaces.fields.values()
        )
        self._inspect()
        #: For Atari: the emulator, and its state before this episode, unless a seed alone began that.
        self._emulator, self._start = Emulator.of(env), cast(np.ndarray | None, None)
        self._seed, self._episode, self._limit, self._frames, self._return = 0, -1, np.inf, 0, 0.0
        self._actions: list[Any] | None = []
        self._arrays: tuple[np.ndarray, ...] = ()
        self._scalar_action = isinstance(env.action_space, gym.spaces.Discrete)
        self._has_scalar_box = any(leaf.kind == "box" and not leaf.shape for leaf in spaces.action.leaves)
        lone = isinstance(env.observation_space, gym.spaces.Box) and not spaces.masked
        self._plain = next(iter(spaces.fields.values())) if lone else None
        #: `restore` reads this, since a vector environment can set an attribute per copy but not pass one.
        self.saved: dict[str, Any] = {}

    def _inspect(self) -> None:
        """Learn how to read `env`, which a task may have replaced."""
        env, spaces = self.env, self.spaces
        if (method := mask_method(env)) and spaces.expects_no_mask:
            raise EnvironmentFault(LATE_MASK)
        self._mask_method, self._reading = method if spaces.masked else None, spaces
        if spaces.masked and len(spaces.action.leaves) > 1:
            self._reading = replace(spaces, declared=Layout(env.action_space))
        self._minigrid = minigrid_of(env)
        self._keeper = ScoreKeeper(env, self._raw_returns) or None

    def reset(self, *, seed: int | None = None, options: object = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            seed_spaces(self._own, seed)
        self._seed, self._episode = (self._seed, self._episode + 1) if seed is None else (seed, 0)
        runs_on = self._episode and not (self._mix or self._task)
        self._start = self._emulator.state() if self._emulator and runs_on else None
        return self._begin(self._mix.draw(derive_seed(self._seed, self._episode, 0)) if self._mix else None)

    def assign(self, mix: TaskMix) -> None:
        self._mix = mix
        self._abandoned = self._task is not None and mix.abandons(self._task[0])

    def _adopt(self, task: tuple[int, Task] | None) -> None:
        self._abandoned = False
        others = self._mix.tasks if self._mix else ()
        chosen, self._task = task[1] if task else Task(), task
        if (env := self._variants.select(chosen, others)) is not self.env:
            self.env = env
            seed_spaces(env, derive_seed(self._seed, self._episode))
            self._inspect()
        if task and isinstance(self.env, ShowTask):
            self.env.place = task[0]

    def _describe_task(self) -> DescribedTask | None:
        return self._task and (self._task[0], self._task[1].describe())

    @staticmethod
    def _read_task(description: DescribedTask | None) -> tuple[int, Task] | None:
        return description and (description[0], Task(**description[1]))

    def _begin(self, task: tuple[int, Task] | None) -> tuple[Any, dict[str, Any]]:
        env_seed = derive_seed(self._seed, self._episode)
        if self._own_process:  # Else the learner's process seeds them, for all its copies together.
            seed_globals(derive_seed(env_seed, GLOBALS))
        if task or self._task:
            self._adopt(task)
        if self.time_limit:
            draw = 2 * derive_seed(env_seed) / SEEDS - 1
            self._limit = max(1, round(self.time_limit * (1 + self.jitter * draw)))
        self._frames, self._return, self._actions = 0, 0.0, []
        try:
            result = self._reset_env(env_seed)
            if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
                raise EnvironmentFault("reset() must return (observation, info)")
            if self._keeper is not None:
                self._keeper.take()  # A wrapper may step while it resets.
            return self._read(*result), {}
        except FAULTS as error:
            raise fault_from(error) from error

    def _reset_env(self, seed: int) -> Any:
        if self._emulator is None or self._start is None:
            return self.env.reset(seed=seed)
        self._emulator.restore(self._start)
        with self._emulator.kept_loaded():
            return self.env.reset(seed=seed)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if self._has_scalar_box:  # Batching turned it into a numpy scalar, and a Box holds arrays.
            layout = self.spaces.action
            parts = zip(layout.leaves, layout.flatten(action), strict=True)
            action = layout.unflatten(
                [part if leaf.kind == "discrete" else np.asarray(part) for leaf, part in parts]
            )
        if self._actions is not None:
            # Copied, since an environment may change its action in place.
            self._actions.append(action if self._scalar_action else copy.deepcopy(action))
            if len(self._actions) > MAX_RECORDED_STEPS:
                self._actions = None
        total = 0.0
        kept: dict[str, Any] = {} if self._task is None else {TASK: float(self._task[0])}
        try:
            for _ in range(self.action_repeat):
                result = self.env.step(action)
                if len(result) != 5:
                    raise EnvironmentFault(
                        "step() must return (observation, reward, terminated, truncated, info)"
                    )
                observation, reward, terminated, truncated, info = result
                total += reward if type(reward) is float else np.asarray(reward, float).item()
                self._frames += 1
                truncated = truncated or self._frames >= self._limit or self._abandoned
                if info:
                    keep_reports(info, kept, self._info_keys)
                    if self.spaces.expects_no_mask and MASK in info:
                        raise EnvironmentFault(LATE_MASK)
                if terminated or truncated:
                    break
            if not math.isfinite(total):
                raise EnvironmentFault(f"its reward is {total}")
            self._return += total
            if self._keeper is not None:
                kept |= self._keeper.take()
            if self._minigrid is not None and POSITION not in info:
                kept[COLUMNS[0]], kept[COLUMNS[1]] = map(float, self._minigrid.agent_pos)
            if self.spaces.masked and terminated and info.get(MASK) is None:
                info = {MASK: np.ones(sum(self.spaces.choices), bool)}  # No action follows, so none is owed.
            return self._read(observation, info), total, bool(terminated), bool(truncated), kept
        except FAULTS as error:
            raise fault_from(error) from error

    def _read(self, observation: Any, info: dict[str, Any]) -> tuple[np.ndarray, ...]:
        if type(observation) is np.ndarray and (observation.shape, observation.dtype) == self._plain:
            self._arrays = (observation.copy(),)  # The common case, at a tenth of the cost.
            return self._arrays
        mask = None
        if self.spaces.masked:
            mask = self._mask_method() if self._mask_method else info.get(MASK)
        self._arrays = tuple(read_observation(self._reading, observation, mask).values())
        return self._arrays

    def _recorded_actions(self) -> list[np.ndarray]:
        flat = map(self.spaces.action.flatten, self._actions or ())
        return [np.array(leaf) for leaf in zip(*flat, strict=True)]

    def snapshot(self) -> dict[str, Any]:
        return {
            "seed": self._seed,
            "episode": self._episode,
            "actions": None if self._actions is None else self._recorded_actions(),
            "observation": list(self._arrays),
            "return": self._return,
            "task": self._describe_task(),
            "emulator": self._start,
        }

    def restore(self) -> tuple[bool, tuple[np.ndarray, ...]]:
        """Replay the saved episode. If that ends anywhere else, begin the next one and say so."""
        saved, self.saved = self.saved, {}
        self._seed, self._episode, self._start = saved["seed"], saved["episode"], saved.get("emulator")
        seed_spaces(self._own, derive_seed(self._seed, self._episode))
        self._begin(self._read_task(saved["task"]))
        exact = saved["actions"] is not None and self._replay(saved["actions"])
        exact = exact and self._return == saved["return"]
        exact = exact and all(map(np.array_equal, self._arrays, saved["observation"]))
        if not exact:
            self.reset()
        if self._mix is not None:
            self.assign(self._mix)
        return exact, self._arrays

    def _replay(self, actions: list[np.ndarray]) -> bool:
        try:
            for parts in zip(*actions, strict=True):
                PULSE.beats += 1
                _, _, terminated, truncated, _ = self.step(self.spaces.action.unflatten(parts))
                if terminated or truncated:
                    return False
        except EnvironmentFault:  # An action that was valid then need not be in a diverged episode.
            return False
        return True

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        release(self._own.unwrapped)
        self._variants.close_extras()
        with contextlib.suppress(SystemExit):  # pygame's tutorials end with `pygame.quit(); sys.exit()`.
            self._own.close()
