"""Tiny environments with a known answer."""

import os
import random
import time

import gymnasium as gym
import numpy as np
from gymnasium import spaces

BOX = spaces.Box(-1, 1, (1,))


class Match(gym.Env):
    """One step: a sign is shown, and the action should repeat it. The best return is 1."""

    observation_space = BOX

    def __init__(self, continuous=False):
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = int(self.np_random.integers(2))
        return np.array([2 * self.cue - 1], np.float32), {}

    def step(self, action):
        hit = 1 - abs(action[0] - (self.cue - 0.5)) if np.ndim(action) else action == self.cue
        return np.zeros(1, np.float32), float(hit), True, False, {}


class Detour(gym.Env):
    """Stopping at once pays 0.5. Going on three times pays 1, but only at the end."""

    observation_space = spaces.Discrete(4)

    def __init__(self, continuous=False):
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.position = 0
        return 0, {}

    def step(self, action):
        if np.sum(action) <= 0:
            return self.position, 0.5 * (self.position == 0), True, False, {}
        self.position += 1
        return self.position, float(self.position == 3), self.position == 3, False, {}


class Constant(gym.Env):
    """Pays 1 a step for 4 steps, and looks the same throughout."""

    observation_space = BOX

    def __init__(self, continuous=False, terminate=False, truncate=True):
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)
        self.ends = terminate, truncate

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.ones(1, np.float32), {}

    def step(self, action):
        self.t += 1
        return np.ones(1, np.float32), 1.0, *(end and self.t == 4 for end in self.ends), {}


class Counter(gym.Env):
    """Shows (episode's number, step) in one array that it reuses, and pays the step's number."""

    observation_space = spaces.Box(0, np.inf, (2,))
    action_space = spaces.Discrete(2)

    def __init__(self, longest=6):
        self.shown, self.longest = np.zeros(2, np.float32), longest

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.length = self.np_random.integers(1, self.longest + 1)
        # The number carries the length and how the episode ends, so a test can check any step alone.
        self.terminates = bool(self.np_random.integers(2))
        self.shown[:] = self.np_random.integers(1, 1000) * 100 + self.length * 2 + self.terminates, 0
        return self.shown, {}

    def step(self, action):
        self.shown[1] += 1
        over = self.shown[1] == self.length
        return self.shown, self.shown[1], over and self.terminates, over and not self.terminates, {}

    @staticmethod
    def decode(number):
        """An episode's length, and whether it terminates."""
        return number % 100 // 2, number % 2 == 1


class Recall(gym.Env):
    """A sign is shown at the first step only, and asked for `delay` steps later."""

    observation_space = spaces.Box(-1, 1, (2,))
    action_space = spaces.Discrete(2)

    def __init__(self, delay=4):
        self.delay = delay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.t = int(self.np_random.integers(2)), 0
        return np.array([2 * self.cue - 1, 0], np.float32), {}

    def step(self, action):
        over = self.t == self.delay
        self.t += 1
        return (
            np.array([0, self.t == self.delay], np.float32),
            float(over and action == self.cue),
            over,
            False,
            {},
        )


class Cue(gym.Env):
    """One step: one of two observations is shown, and `score(action, cue)` is paid."""

    def __init__(self, observation_space=BOX, shown=None, action_space=None, score=None):
        self.observation_space, self.action_space = observation_space, action_space or spaces.Discrete(2)
        self.shown = shown or [np.array([-1], np.float32), np.array([1], np.float32)]
        self.score = score or (lambda action, cue: action == cue)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = int(self.np_random.integers(2))
        return self.shown[self.cue], {}

    def step(self, action):
        assert self.action_space.contains(action)
        return self.shown[0], self.score(action, self.cue), True, False, {}


class Tagged(Counter):
    """A `Counter` that reports the process it runs in and its `level`, and fails when told to."""

    def __init__(self, level=0, fail_at=None, stall_file=None):
        super().__init__()
        self.level, self.fail_at, self.stall_file, self.steps = level, fail_at, stall_file, 0
        self.offsets = np.ones(2)

    def step(self, action):
        self.steps += 1
        if self.steps == self.fail_at:
            raise ZeroDivisionError("no luck")
        if self.stall_file and os.path.exists(self.stall_file):
            os.rename(self.stall_file, f"{self.stall_file}.taken")
            time.sleep(3600)
        info = {"log/pid": os.getpid(), "log/level": self.level, "log/offset": self.offsets[0]}
        return *super().step(action)[:4], info


class Paid(gym.Env):
    """One step, which pays `pay`. That changes by `gain` with every episode that it lasts."""

    observation_space, action_space = BOX, spaces.Discrete(2)
    pay = gain = gained = 0

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.gained += self.gain
        return np.zeros(1, np.float32), self.pay + self.gained * bool(self.gain), True, False, {}


class Dice(gym.Env):
    """Draws from every generator but its own, when it is made too."""

    observation_space = BOX

    def __init__(self, loaded=True):
        self.action_space, self.bias = spaces.Discrete(1000), loaded * np.random.random()

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        roll = self.bias + np.random.random() + random.random()
        return np.zeros(1, np.float32), roll + self.own_roll(), True, False, {}

    def own_roll(self):
        return int(self.action_space.sample())


class BlindDice(Dice):
    def own_roll(self):
        return 0


class Game(gym.Env):
    """Pays 50 on each of four steps."""

    observation_space, action_space = BOX, spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.t += 1
        return np.zeros(1, np.float32), 50.0, self.t == 4, False, {}


def clipped():
    return gym.wrappers.ClipReward(Game(), -1, 1)
