"""Finding out whether a run in this environment would resume exactly."""

import contextlib
import copy
from typing import Any

from gymnasium.utils.env_checker import data_equivalence

from lightning_rl.envs.adapters.gymnasium import EnvBatch
from lightning_rl.envs.adapters.vectors import WholeVector
from lightning_rl.envs.check.actions import RandomActions
from lightning_rl.envs.source import EnvSource


def _play(envs: EnvBatch, steps: int, seed: int) -> list[Any]:
    """What the copies showed and paid."""
    actions, seen = RandomActions(envs.spaces, seed), []
    for _ in range(steps):
        step = envs.step(actions.suit(envs))
        seen.append(copy.deepcopy((envs.obs, step.reward, step.terminated, step.truncated)))
    return seen


def check_resume(source: EnvSource, copies: int, steps: int) -> str | None:
    """Save after `steps`, restore into new copies, and play on in both. Returns what differed, or None."""
    envs = source.open(copies)
    if not isinstance(envs, EnvBatch):
        envs.close(raise_if_closed=False)
        return "a TorchRL environment cannot replay an episode"
    with contextlib.closing(envs):
        if isinstance(envs, WholeVector):
            return "a native vector environment cannot replay one copy's episode"
        envs.reset(0)
        _play(envs, steps, 0)
        saved = copy.deepcopy(envs.state_dict())
        wanted = _play(envs, steps // 4 + 1, 1)
    restored = source.open(copies)
    assert isinstance(restored, EnvBatch)
    with contextlib.closing(restored):
        if restored.load_state_dict(saved).any():
            return "replaying an episode's seed and actions in a new copy leads to another state"
        if not data_equivalence(_play(restored, len(wanted), 1), wanted, exact=True):
            return "a restored copy looks the same and then behaves differently, so it keeps hidden state"
    return None
