"""What each benchmark runs: our presets beside the peers' matching settings."""

from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np

FIRST_SEED = 101  # Presets are tuned on lower seeds.
SCORE_EPISODES = 100
SOLVED_EPISODES = 20
# Far from the training seeds, so that no evaluation episode starts as a training episode did.
EVALUATION_SEED_OFFSET = 1_000_000


@dataclass(frozen=True)
class Linear:
    """A schedule from `start` to zero over the step budget."""

    start: float

    def __call__(self, progress_remaining: float) -> float:
        return self.start * progress_remaining


@dataclass(frozen=True, kw_only=True)
class Training:
    """One training run. `settings` are the peer's constructor arguments; ours are in the preset."""

    algorithm: str
    env: str
    steps: int
    num_envs: int = 1
    settings: dict[str, Any] = field(default_factory=dict)
    #: Whether the peer normalises observations and rewards, as our preset does.
    normalized: bool = False

    @property
    def is_atari(self) -> bool:
        return self.env.startswith("ALE/")

    def make_env(self) -> gym.Env:
        if self.env.startswith("MinAtar/"):
            from minatar.gym import BaseEnv

            game = BaseEnv(self.env.partition("/")[2].lower(), use_minimal_action_set=True)
            planes = gym.spaces.Box(0, 1, np.roll(game.observation_space.shape, 1).tolist())
            return gym.wrappers.TransformObservation(game, lambda x: np.moveaxis(x, 2, 0), planes)
        if not self.is_atari:
            return gym.make(self.env)
        atari = gym.make(f"ale_py:{self.env}", frameskip=1)
        return gym.wrappers.AtariPreprocessing(atari, grayscale_newaxis=True)


@dataclass(frozen=True, kw_only=True)
class Workload(Training):
    """A speed workload, with each peer's faster number of torch threads."""

    threads: dict[str, int]


@dataclass(frozen=True, kw_only=True)
class Task(Training):
    """A race to a mean return of `threshold`, checked `every` steps."""

    threshold: float
    every: int
    seeds: int
    threads: int


@dataclass(frozen=True)
class ZooEntry:
    """A score published by the RL Zoo (a single run), and its step budget."""

    env: str
    score: float
    steps: int
    seeds: int = 5
    first_seed: int = FIRST_SEED


# Both peers build the same networks from these settings, and take the same gradient steps on the same
# batches. SBX differs only in clipping: none for DQN, and actor and critic apart for PPO.
#
# `threads` is each peer's faster count, from up to three interleaved pairs on two idle cores. Steps/s with
# one torch thread / two (JAX uses every core either way, so SBX's differences are mostly drift):
#                        PPO             DQN             SAC
#   Stable-Baselines3    6,270 / 6,110   620 / 690       56 / 62
#   SBX                  5,690 / 6,430   1,330 / 1,310   121 / 125
SPEED = {
    "ppo": Workload(
        algorithm="PPO",
        env="CartPole-v1",
        steps=65_536,
        num_envs=8,
        settings={
            "n_steps": 128,
            "n_epochs": 4,
            "batch_size": 256,
            "policy_kwargs": {"net_arch": {"pi": [64, 64], "vf": [64, 64]}},
        },
        threads={"sb3": 1, "sbx": 2},
    ),
    "dqn": Workload(
        algorithm="DQN",
        env="CartPole-v1",
        steps=6_144,
        settings={
            "learning_starts": 1_024,
            "batch_size": 64,
            "train_freq": 256,
            "gradient_steps": 128,
            "learning_rate": 2.3e-3,
            "buffer_size": 100_000,
            "exploration_fraction": 0.16,
            "exploration_final_eps": 0.04,
            # Weights change once a round, so the Zoo's 10 would only add identical copies.
            "target_update_interval": 256,
            "policy_kwargs": {"net_arch": [256, 256]},
        },
        threads={"sb3": 2, "sbx": 1},
    ),
    "sac": Workload(
        algorithm="SAC",
        env="Pendulum-v1",
        steps=600,
        settings={
            "learning_starts": 100,
            "batch_size": 256,
            "train_freq": 1,
            "gradient_steps": 1,
            "policy_kwargs": {"net_arch": [256, 256]},
        },
        threads={"sb3": 2, "sbx": 2},
    ),
    "mujoco": Workload(
        algorithm="PPO",
        env="HalfCheetah-v4",
        steps=32_768,
        num_envs=16,
        settings={
            "n_steps": 128,
            "n_epochs": 10,
            "batch_size": 256,
            "policy_kwargs": {"net_arch": {"pi": [64, 64], "vf": [64, 64]}},
        },
        normalized=True,
        threads={"sb3": 1},
    ),
    "atari": Workload(
        algorithm="PPO",
        env="ALE/Pong-v5",
        steps=6_144,
        num_envs=8,
        settings={"n_steps": 128, "n_epochs": 4, "batch_size": 256, "clip_range": 0.1, "ent_coef": 0.01},
        threads={"sb3": 2},
    ),
}

# Keyed by our preset. Settings and budgets: hyperparams/{ppo,sac}.yml in DLR-RM/rl-baselines3-zoo.
# With one thread / two, CartPole took 16.9 / 17.4 s and two LunarLander rounds 28 / 37 s; SAC is as above.
SOLVED = {
    "ppo/cartpole": Task(
        algorithm="PPO",
        env="CartPole-v1",
        steps=100_000,
        num_envs=8,
        settings={
            "n_steps": 32,
            "n_epochs": 20,
            "batch_size": 256,
            "gamma": 0.98,
            "gae_lambda": 0.8,
            "learning_rate": Linear(1e-3),
            "clip_range": Linear(0.2),
        },
        threshold=475,
        every=2_048,
        seeds=5,
        threads=1,
    ),
    "sac/pendulum": Task(
        algorithm="SAC",
        env="Pendulum-v1",
        steps=20_000,
        settings={"learning_rate": 1e-3},
        threshold=-200,
        every=500,
        seeds=5,
        threads=2,
    ),
    "ppo/lunarlander": Task(
        algorithm="PPO",
        env="LunarLander-v3",
        steps=1_000_000,
        num_envs=16,
        settings={
            "n_steps": 1_024,
            "n_epochs": 4,
            "batch_size": 64,
            "gamma": 0.999,
            "gae_lambda": 0.98,
            "ent_coef": 0.01,
        },
        threshold=200,
        every=16_384,
        seeds=3,
        threads=1,
    ),
}

# SBX's side of the race on HalfCheetah. Each has the settings of our preset for that algorithm, which are
# made for a short run on a CPU, and SAC has TQC's learning rate and warm-up. SBX's own critics for CrossQ are
# 1,024 wide.
RACE = {
    algorithm.lower(): Task(
        algorithm=algorithm,
        env="HalfCheetah-v4",
        steps=1_000_000,
        settings={"learning_rate": 1e-3, "learning_starts": 5_000, "policy_kwargs": {"net_arch": [256, 256]}},
        threshold=4_000,
        every=2_500,
        seeds=3,
        threads=2,
    )
    for algorithm in ("SAC", "TQC", "CrossQ")
}

# TorchRL's side of the race on the particle world, with the settings of `marl/spread`.
SPREAD = Task(
    algorithm="MAPPO",
    env="mpe2.simple_spread_v4:parallel_env",
    steps=400_000,
    num_envs=40,
    settings={
        "rollout_steps": 25,
        "lr": 2e-3,
        "gamma": 0.9,
        "gae_lambda": 0.7,
        "epochs": 6,
        "batch_size": 500,
        "entropy_coef": 0.03,
    },
    threshold=-15,
    every=40_000,
    seeds=3,
    threads=1,
)
#: In an evaluation. One game's return has a standard deviation of about 5.
SPREAD_GAMES = 100

# Keyed by our preset. The Zoo's LunarLander and Hopper are older versions of the environments.
# A preset that was changed after its scores on seeds 101–105 were seen is reported on others.
ZOO = {
    "zoo/ppo-cartpole": ZooEntry("CartPole-v1", 500, 100_000, first_seed=201),
    "zoo/ppo-acrobot": ZooEntry("Acrobot-v1", -74, 1_000_000),
    "zoo/ppo-lunarlander": ZooEntry("LunarLander-v3", 242, 1_000_000),
    "zoo/ppo-hopper": ZooEntry("Hopper-v5", 2_410, 1_000_000, seeds=3, first_seed=201),
    "zoo/dqn-cartpole": ZooEntry("CartPole-v1", 500, 50_000, first_seed=301),
    "zoo/dqn-mountaincar": ZooEntry("MountainCar-v0", -101, 120_000),
    "zoo/sac-pendulum": ZooEntry("Pendulum-v1", -157, 20_000, first_seed=201),
    "zoo/sac-mountaincar": ZooEntry("MountainCarContinuous-v0", 94.7, 50_000),
    "zoo/td3-pendulum": ZooEntry("Pendulum-v1", -152, 20_000, first_seed=201),
}

# The peers of `benchmarks.published`. SAC has the settings of `sac/mujoco`. DQN has the network, replay and
# schedules of the MinAtar paper (arXiv 1903.03176), and its library's Adam and update every fourth step.
CURVES = {
    "sac-cheetah": Training(
        algorithm="SAC", env="HalfCheetah-v4", steps=100_000, settings={"learning_starts": 10_000}
    ),
    "dqn-breakout": Training(
        algorithm="DQN",
        env="MinAtar/Breakout",
        steps=1_000_000,
        settings={
            "learning_rate": 2.5e-4,
            "buffer_size": 100_000,
            "learning_starts": 5_000,
            "target_update_interval": 1_000,
            "exploration_fraction": 0.1,
            "exploration_final_eps": 0.1,
        },
    ),
}

# Pairs of algorithm and environment that no preset covers.
DEFAULTS = {
    "ppo-doublependulum": Training(algorithm="PPO", env="InvertedDoublePendulum-v5", steps=60_000),
    "ppo-reacher": Training(algorithm="PPO", env="Reacher-v5", steps=60_000),
    "dqn-acrobot": Training(algorithm="DQN", env="Acrobot-v1", steps=40_000),
    "sac-invertedpendulum": Training(algorithm="SAC", env="InvertedPendulum-v5", steps=6_000),
    "td3-invertedpendulum": Training(algorithm="TD3", env="InvertedPendulum-v5", steps=6_000),
}


def first_seeds(count: int, first: int = FIRST_SEED) -> list[int]:
    return list(range(first, first + count))
