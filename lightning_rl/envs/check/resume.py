"""Finding out whether a run in this environment would resume exactly."""

import copy
from typing import Any

from gymnasium.utils.env_checker import data_equivalence

from lightning_rl.envs.adapters.opening import Opener, opened
from lightning_rl.envs.batch import EnvBatch
from lightning_rl.envs.check.actions import random_actions
from lightning_rl.envs.source import EnvSource
from lightning_rl.functional.tensors import Observation, to_arrays


def _play(envs: EnvBatch, obs: Observation, steps: int, seed: int) -> tuple[list[Any], Observation]:
    """What the copies showed and paid, and what they show now."""
    actions, seen = random_actions(envs, seed), []
    for _ in range(steps):
        step = envs.step(actions.suit(obs))
        seen.append(to_arrays((obs := step.obs, step.reward, step.terminated, step.truncated)))
    return seen, obs


def check_resume(source: EnvSource, copies: int, steps: int, opener: Opener = opened) -> str | None:
    """Save after `steps`, restore into new copies, and play on in both. Returns what differed, or None."""
    with opener(source, copies) as envs:
        if envs.not_restorable:
            return envs.not_restorable
        _, obs = _play(envs, envs.reset(0), steps, 0)
        saved = copy.deepcopy(envs.state_dict())
        wanted, _ = _play(envs, obs, steps // 4 + 1, 1)
    with opener(source, copies) as envs:
        if (restored := envs.load_state_dict(saved)).lost:
            return "replaying an episode's seed and actions in a new copy leads to another state"
        if not data_equivalence(_play(envs, restored.obs, len(wanted), 1)[0], wanted, exact=True):
            return "a restored copy looks the same and then behaves differently, so it keeps hidden state"
    return None
