"""Train TorchRL's MAPPO with the settings of `marl/spread` until it is solved, and print one JSON line."""

import argparse
import json
import sys
from collections.abc import Iterator
from importlib import metadata

import numpy as np
import torch
from mpe2 import simple_spread_v4
from tensordict.nn import TensorDictModule
from torch import Tensor, nn
from torchrl.collectors import Collector
from torchrl.envs import PettingZooWrapper, SerialEnv
from torchrl.modules import MLP, ProbabilisticActor, RunningValueNorm
from torchrl.objectives.multiagent import MAPPOLoss
from torchrl.objectives.value import MultiAgentGAE

from benchmarks.workloads import EVALUATION_SEED_OFFSET, SPREAD, SPREAD_GAMES

AGENTS, OBSERVED, MOVES, HIDDEN = 3, 18, 5, [64, 64]
OBSERVATION, ACTION = ("agent", "observation"), ("agent", "action")
KEYS = {
    name: ("agent", name) for name in ("reward", "done", "terminated", "value", "advantage", "value_target")
}


class Network(nn.Module):
    """A central one reads everyone's observations too, which is what `env.state()` holds."""

    def __init__(self, statistics: RunningValueNorm, outputs: int, central: bool, gain: float) -> None:
        super().__init__()
        self.statistics, self.central = statistics, central
        self.layers = MLP((1 + AGENTS * central) * OBSERVED, outputs, num_cells=HIDDEN)
        linear = [layer for layer in self.layers if isinstance(layer, nn.Linear)]
        for layer in linear:
            nn.init.orthogonal_(layer.weight, gain if layer is linear[-1] else 2**0.5)
            nn.init.zeros_(layer.bias)

    def forward(self, observations: Tensor) -> Tensor:
        own = self.statistics.normalize(observations)
        if self.central:
            own = torch.cat([own, own.flatten(-2).unsqueeze(-2).expand(*own.shape[:-1], -1)], -1)
        return self.layers(own)


@torch.no_grad()
def mean_return(policy: Network, seed: int) -> float:
    """Of deterministic play. In bare environments, since TorchRL's wrapper would make judging slower."""
    env, total = simple_spread_v4.parallel_env(), 0.0
    for game in range(SPREAD_GAMES):
        seen, _ = env.reset(seed=EVALUATION_SEED_OFFSET + seed * SPREAD_GAMES + game)
        while env.agents:
            moves = policy(torch.from_numpy(np.stack(list(seen.values())))).argmax(-1).tolist()
            seen, rewards, *_ = env.step(dict(zip(seen, moves, strict=True)))
            total += sum(rewards.values())
    return total / AGENTS / SPREAD_GAMES


def scale_rewards(rewards: Tensor, returns: RunningValueNorm) -> None:
    """In place, by the running spread of the discounted return, as ours are. A rollout is whole games."""
    total = torch.zeros_like(rewards[:, 0])
    for reward in rewards.unbind(1):
        returns.update(total := SPREAD.settings["gamma"] * total + reward)
    rewards /= returns.scale()


def train(policy: Network, seed: int) -> Iterator[int]:
    """Yields the steps taken, after each round."""
    settings, round_steps = SPREAD.settings, SPREAD.num_envs * SPREAD.settings["rollout_steps"]
    actor = ProbabilisticActor(
        TensorDictModule(policy, [OBSERVATION], [("agent", "logits")]),
        in_keys={"logits": ("agent", "logits")},
        out_keys=[ACTION],
        distribution_class=torch.distributions.Categorical,
        return_log_prob=True,
    )
    critic = TensorDictModule(
        Network(policy.statistics, 1, central=True, gain=1.0), [OBSERVATION], [KEYS["value"]]
    )
    estimate = MultiAgentGAE(
        gamma=settings["gamma"], lmbda=settings["gae_lambda"], value_network=critic, deactivate_vmap=True
    )
    loss = MAPPOLoss(
        actor,
        critic,
        entropy_coeff=settings["entropy_coef"],
        critic_coeff=0.5,
        loss_critic_type="l2",
        functional=False,
    )
    estimate.set_keys(**KEYS)
    loss.set_keys(action=ACTION, **KEYS)
    optimizer = torch.optim.Adam(loss.parameters(), settings["lr"], eps=1e-5, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, SPREAD.steps // round_steps)
    envs = SerialEnv(SPREAD.num_envs, lambda: PettingZooWrapper(simple_spread_v4.parallel_env()))
    envs.set_seed(seed)
    rollouts = Collector(envs, actor, frames_per_batch=round_steps, total_frames=SPREAD.steps)
    returns = RunningValueNorm()
    for number, rollout in enumerate(rollouts, 1):
        scale_rewards(rollout["next", "agent", "reward"], returns)
        with torch.no_grad():
            rows = estimate(rollout).select(*loss.in_keys, *KEYS.values(), strict=False).reshape(-1)
        for _ in range(settings["epochs"]):
            # A row here holds all the agents, and ours holds one.
            for batch in rows[torch.randperm(round_steps)].chunk(
                round_steps * AGENTS // settings["batch_size"]
            ):
                parts = loss(batch)
                optimizer.zero_grad()
                (parts["loss_objective"] + parts["loss_critic"] + parts["loss_entropy"]).backward()
                nn.utils.clip_grad_norm_(loss.parameters(), 0.5)
                optimizer.step()
        schedule.step()
        policy.statistics.update(rows[OBSERVATION])
        yield number * round_steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, required=True)
    seed = parser.parse_args().seed
    torch.set_num_threads(SPREAD.threads)
    torch.manual_seed(seed)
    statistics = RunningValueNorm(shape=OBSERVED)
    statistics.update(torch.tensor([[-1.0], [1.0]]).expand(2, OBSERVED))  # A spread of 1 to start from.
    policy, solved_at_step = Network(statistics, MOVES, central=False, gain=0.01), None
    for steps in train(policy, seed):
        if steps % SPREAD.every == 0:
            print(steps, score := mean_return(policy, seed), file=sys.stderr)
            if score >= SPREAD.threshold:
                solved_at_step = steps
                break
    print(json.dumps({"solved_at_step": solved_at_step, "version": metadata.version("torchrl")}))


if __name__ == "__main__":
    main()
