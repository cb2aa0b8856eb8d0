"""Environments whose spaces have parts, in an order of the caller's choice.

Stored checkpoints name this module, so it stays outside `support`.
"""

import gymnasium as gym
import numpy as np
from gymnasium import spaces as S

UNIT = S.Box(-1, 1, (1,))


def ordered(flipped, **parts):
    return S.Dict(list(parts.items())[:: -1 if flipped else 1])


class Arm(gym.Env):
    """Pays for pushing at `speed`, and turning against `angle`. Only their names tell the two apart."""

    def __init__(self, flipped=False):
        self.observation_space = ordered(flipped, speed=UNIT, angle=UNIT)
        self.action_space = ordered(flipped, turn=UNIT, push=UNIT)

    def look(self):
        self.seen = {key: self.np_random.uniform(-1, 1, 1).astype(np.float32) for key in ("speed", "angle")}
        return self.seen

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.look(), {}

    def step(self, action):
        miss = abs(action["push"] - self.seen["speed"]) + abs(action["turn"] + self.seen["angle"])
        self.t += 1
        return self.look(), -float(miss[0]), False, self.t == 5, {}

    @staticmethod
    def expert(observation):
        return {"push": observation["speed"], "turn": -observation["angle"]}


def _flat(open_):
    return np.concatenate(list(open_.values()))


#: Ways to give a mask, from the open options of each choice in the action space's order.
FORMS = {
    "flat": _flat,
    "numbers": lambda open_: _flat(open_).astype(float).tolist(),
    "list": lambda open_: [part.tolist() for part in open_.values()],
    "tuple": lambda open_: tuple(part.astype(np.int8) for part in open_.values()),
    "dict": lambda open_: dict(sorted(open_.items())),
}


class Gates(gym.Env):
    """Each of two choices has one open option. It pays 1 for those, and unless `lenient`, insists."""

    def __init__(self, form="flat", where="method", flipped=False, lenient=False):
        self.form, self.where, self.lenient = FORMS[form], where, lenient
        self.action_space = ordered(flipped, lane=S.Discrete(3, start=1), gear=S.Discrete(4))
        self.observation_space = S.Dict(x=UNIT)
        if where == "observation":
            bits = {key: S.MultiBinary(int(part.n)) for key, part in self.action_space.items()}
            mask = {"tuple": S.Tuple(bits.values()), "dict": S.Dict(bits)}.get(form, S.MultiBinary(7))
            self.observation_space = S.Dict(x=UNIT, action_mask=mask)
        if where == "method":
            self.action_masks = self.mask

    def mask(self):
        return self.form(
            {key: np.arange(x.n) + x.start == self.open[key] for key, x in self.action_space.items()}
        )

    def look(self):
        self.open = {"lane": self.np_random.integers(1, 4), "gear": self.np_random.integers(4)}
        observation, mask = (
            {"x": self.np_random.uniform(-1, 1, 1).astype(np.float32)},
            {"action_mask": self.mask()},
        )
        return observation | (
            mask if self.where == "observation" else {}
        ), mask if self.where == "info" else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.look()

    def step(self, action):
        kept = action == self.open
        assert kept or self.lenient
        self.t += 1
        observation, info = self.look()
        return observation, float(kept), False, self.t == 3, info


class Board(gym.Env):
    """Shows random bits or bytes in any Box."""

    action_space = S.Discrete(5)

    def __init__(self, shape, high=1, dtype="uint8"):
        self.observation_space = S.Box(0, high, tuple(shape), np.dtype(dtype).type)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        space = self.observation_space
        return self.np_random.integers(2, size=space.shape).astype(space.dtype), {}

    def step(self, action):
        return self.reset()[0], float(action == 1), True, False, {}
