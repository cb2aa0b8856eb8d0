"""Environments, callbacks and an algorithm such as a user would name by import path, and tiny runs."""

import sys
import uuid

import gymnasium as gym
import numpy as np
import torch
from lightning.pytorch import Callback

from lightning_rl import PPO, Algorithm
from lightning_rl.networks.encoders import DefaultEncoder
from lightning_rl.runs.journal import read_entries

NETWORK = "--model.hidden [8] --model.batch_size 16"
QUICK = "--eval.episodes 2 --eval.max_steps 30"
#: Rounds of 32 steps.
TINY_PPO = f"--model PPO {NETWORK} --model.epochs 1 --data.num_envs 2 --data.rollout_steps 16 {QUICK}"
#: Rounds of 10 steps, and a buffer that wraps at 100.
REPLAY = (
    f"{NETWORK} --data.num_envs 2 --data.rollout_steps 5 --data.warmup_steps 20 --data.buffer_size 100 "
    f"--ratio.updates_per_step 0.23 {QUICK}"
)
CARTPOLE = f"{TINY_PPO} --data.env CartPole-v1"


def points(folder):
    """Every logged (metric, step, value), less those that measure the machine."""
    return sorted(
        (name, entry["step"], value)
        for entry, _ in read_entries(folder.metrics)
        for name, value in entry["metrics"].items()
        if not name.startswith(("perf/", "time/"))
    )


class Scripted(gym.Env):
    """Episodes of `length` steps whose return is `pay`."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gym.spaces.Discrete(2)
    pay = 1.0

    def __init__(self, length=4, offset=0.0, **anything):
        self.length, self.offset = length, offset

    def observe(self):
        return (self.offset + self.np_random.normal(size=2)).astype(np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        self.time += 1
        over = self.time == self.length
        return self.observe(), self.pay * over, over, False, {"log/time": self.time}


class Offset(Scripted):
    """Pays for naming the side of 1,000 that the first input is on."""

    def __init__(self):
        super().__init__(length=10, offset=1000.0)

    def observe(self):
        self.seen = super().observe()
        return self.seen

    def step(self, action):
        right = action == (self.seen[0] > self.offset)
        observation, _, *rest = super().step(action)
        return observation, float(right), *rest


class Unrepeatable(Scripted):
    """Ignores its seed, as a robot would."""

    def observe(self):
        return np.random.default_rng(uuid.uuid4().int).normal(size=2).astype(np.float32)


class Noisy(Scripted):
    """Draws from the global generators of numpy and torch."""

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, np.random.rand() + torch.rand(()).item(), *rest


class Breaking(Scripted):
    def step(self, action):
        raise RuntimeError("the arm fell off")


class StopAt(Callback):
    """Ends a run early, as a signal does."""

    def __init__(self, *steps):
        self.steps = steps

    def on_train_batch_end(self, trainer, pl_module, *args):
        trainer.should_stop |= pl_module.clock.env_steps in self.steps

    on_train_start = on_train_batch_end


class Interrupt(Callback):
    """Stops a run after its first metric and before its first checkpoint."""

    def on_train_start(self, trainer, pl_module):
        pl_module.report({"eval/return": -1.0})
        sys.exit(1)


class Watch(Callback):
    """Calls `look(algorithm)` after every round and keeps the answers by step."""

    def __init__(self, look):
        self.look, self.seen = look, {}

    def on_train_batch_end(self, trainer, pl_module, *args):
        self.seen[pl_module.clock.env_steps] = self.look(pl_module)


class Report(Callback):
    def on_train_batch_start(self, trainer, *args):
        print(trainer.precision, torch.are_deterministic_algorithms_enabled(), torch.is_anomaly_enabled())


class Encoder(DefaultEncoder):
    pass


class Greeter(PPO):
    """A user's algorithm, with an option of its own and one of torch's optimisers.

    Args:
        greeting: Reported as a metric.
    """

    def __init__(self, greeting: float = 1.0, **kwargs):
        super().__init__(**kwargs)
        self.greeting = greeting

    def configure_optimizers(self):
        self.optimizer = torch.optim.SGD(self.parameters(), self.lr, momentum=0.9)
        return self.optimizer

    def anneal(self, progress):
        Algorithm.anneal(self, progress)
        self.meter.add({"train/greeting": self.greeting, "train/lr": self.optimizer.param_groups[0]["lr"]})
