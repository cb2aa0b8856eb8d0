"""Independent seeds from one."""

import hashlib
import random
import sys
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import gymnasium as gym

#: Every simulator accepts seeds below this, with room to add a copy's index.
SEEDS = 2**30
# The streams of a seed. A changed number changes what every seed gives.
TRAINING, REPLAY, EVALUATION, GLOBALS, IMPORTANCE, DATASET, CONTEXT, TESTING = range(8)
REPORTING, RECORDING, SPACES, RATING, SEATS = 100, 2000, 3000, 4000, 5000


def derive_seed(*keys: int) -> int:
    # Every episode needs one, and numpy's SeedSequence takes as long as two CartPole steps.
    digest = hashlib.blake2b(b" ".join(b"%d" % key for key in keys), digest_size=4).digest()
    return int.from_bytes(digest, "little") % SEEDS


def seed_spaces(env: "gym.Env", seed: int) -> None:
    """An environment may draw from its own spaces, as for a random opponent, which `reset` does not seed."""
    spaces = vars(env).get("agents_spaces") or (
        getattr(x, f"{kind}_space", None) for x in (env, env.unwrapped) for kind in ("observation", "action")
    )
    for place, space in enumerate({id(space): space for space in spaces if space is not None}.values()):
        space.seed(derive_seed(seed, SPACES, place))


def reseeded(value: Any) -> Any:
    """A copy of a random generator would repeat the others, so it goes on from its own and a global draw."""
    torch = sys.modules.get("torch")
    if isinstance(value, np.random.Generator):
        return np.random.Generator(
            type(value.bit_generator)([int(value.integers(SEEDS)), random.randrange(SEEDS)])
        )
    if isinstance(value, random.Random | np.random.RandomState):
        value.seed(derive_seed(int(value.random() * SEEDS), random.randrange(SEEDS)))
    elif torch is not None and isinstance(value, torch.Generator):
        value.manual_seed(derive_seed(value.initial_seed(), random.randrange(SEEDS)))
    return value


def seed_globals(seed: int) -> None:
    """The global generators of Python, numpy and torch. An environment's process may have no torch."""
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)
