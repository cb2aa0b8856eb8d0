"""One judge for both libraries' policies on the batched simulator."""

from collections.abc import Callable

import torch
from tensordict import TensorDict
from torch import Tensor

from benchmarks.workloads import EVALUATION_SEED_OFFSET
from lightning_rl.envs.builtin.servos import Servos

ROLLOUT_STEPS, EPISODES = 24, 1024


@torch.no_grad()
def score(act: Callable[[TensorDict], Tensor], seed: int) -> float:
    """The mean return of each copy's first episode. It leaves training's random numbers alone."""
    with torch.random.fork_rng([]):
        torch.manual_seed(EVALUATION_SEED_OFFSET + seed)
        env, total, alive = Servos(EPISODES), torch.zeros(EPISODES), torch.ones(EPISODES, dtype=torch.bool)
        obs = env.get_observations()
        while alive.any():
            obs, reward, done, _ = env.step(act(obs))
            total, alive = total + reward * alive, alive & ~done
    return float(total.mean())
