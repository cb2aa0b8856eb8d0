"""Train Stable-Baselines3 or SBX once, in this process, and print the result as one JSON line."""

import argparse
import importlib
import json
import time
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from benchmarks import workloads
from benchmarks.workloads import Task, Training, Workload

MODULES = {"sb3": "stable_baselines3", "sbx": "sbx"}
CURVE_EPISODES = 5
UNTIMED_ROUNDS = 3  # They hold the JIT compilation.


class Stopwatch(BaseCallback):
    """Notes when collection begins, and when the steady state does."""

    def __init__(self, warmup_steps: int) -> None:
        super().__init__()
        self.warmup_steps = warmup_steps
        self.learning_rounds = 0
        self.first_step_at: float | None = None
        self.steady_from: tuple[int, float] | None = None

    def _on_rollout_start(self) -> None:
        if self.first_step_at is None:
            self.first_step_at = time.time()
        # A rollout starts right after the previous round's updates.
        if self.model.num_timesteps > self.warmup_steps:
            self.learning_rounds += 1
            if self.learning_rounds == UNTIMED_ROUNDS:
                compile_truncation(self.model)
                self.steady_from = self.model.num_timesteps, time.perf_counter()

    def _on_step(self) -> bool:
        return True


class StopWhenSolved(BaseCallback):
    """Evaluates between rounds. `EvalCallback` does so before a round's updates, a rollout later."""

    def __init__(self, task: Task, seed: int) -> None:
        super().__init__()
        self.task = task
        self.env = evaluation_env(task, seed)
        self.next_check = task.every
        self.solved_at_step: int | None = None

    def _on_rollout_start(self) -> None:
        steps = self.model.num_timesteps
        if steps >= self.next_check:
            self.next_check = (steps // self.task.every + 1) * self.task.every
            if np.mean(play(self.model, self.env, workloads.SOLVED_EPISODES)) >= self.task.threshold:
                self.solved_at_step = steps

    def _on_training_end(self) -> None:
        if self.solved_at_step is None:
            self._on_rollout_start()

    def _on_step(self) -> bool:
        return self.solved_at_step is None


class Curve(BaseCallback):
    """Evaluates between rounds, twenty times over the budget."""

    def __init__(self, case: Training, seed: int, steps: int) -> None:
        super().__init__()
        self.env, self.every = evaluation_env(case, seed, CURVE_EPISODES), steps // 20
        self.points: list[tuple[int, float]] = []

    def _on_rollout_start(self) -> None:
        if (steps := self.model.num_timesteps) >= len(self.points) * self.every:
            self.points.append((steps, float(np.mean(play(self.model, self.env, CURVE_EPISODES)))))

    def _on_training_end(self) -> None:
        self._on_rollout_start()

    def _on_step(self) -> bool:
        return True


class MinAtarNetwork(BaseFeaturesExtractor):
    """The MinAtar paper's convolution, since the DQN paper's are larger than its pictures."""

    def __init__(self, space: Any) -> None:
        super().__init__(space, 16 * 8 * 8)
        self.convolution = torch.nn.Conv2d(space.shape[0], 16, 3)

    def forward(self, planes: torch.Tensor) -> torch.Tensor:
        return self.convolution(planes).relu().flatten(1)


def compile_truncation(model: Any) -> None:
    """SBX's PPO compiles a one-row value function at its first time limit, which comes mid-run."""
    if hasattr(model, "vf"):
        observation, _ = model.policy.prepare_obs(model._last_obs[0])
        model.vf.apply(model.policy.vf_state.params, observation).flatten().item()


def evaluation_env(case: Training, seed: int, copies: int = workloads.SOLVED_EPISODES) -> Any:
    # Copy i is seeded with seed + i, so neighbouring seeds are spread out to share no episode.
    return make_vec_env(case.make_env, copies, seed=workloads.EVALUATION_SEED_OFFSET + seed * copies)


def play(model: Any, env: Any, episodes: int) -> list[float]:
    returns, _ = evaluate_policy(model, env, episodes, deterministic=True, return_episode_rewards=True)
    return np.asarray(returns, dtype=float).tolist()


def build(library: str, training: Training, seed: int) -> Any:
    algorithm = getattr(importlib.import_module(MODULES[library]), training.algorithm)
    env = make_vec_env(training.make_env, training.num_envs, seed=seed)
    env = VecFrameStack(env, 4) if training.is_atari else VecNormalize(env) if training.normalized else env
    policy = "CnnPolicy" if training.is_atari else "MlpPolicy"
    settings = training.settings
    if training.env.startswith("MinAtar/"):
        settings = settings | {
            "policy_kwargs": {"features_extractor_class": MinAtarNetwork, "net_arch": [128]}
        }
    return algorithm(policy, env, seed=seed, device="cpu", **settings)


def speed(library: str, workload: Workload, seed: int, steps: int) -> dict[str, Any]:
    model = build(library, workload, seed)
    watch = Stopwatch(workload.settings.get("learning_starts", 0))
    # JAX runs asynchronously, but SBX reads each round's losses, so no work is left when this returns.
    model.learn(steps, watch)
    end = time.perf_counter()
    if watch.steady_from is None:
        raise SystemExit(f"{steps} steps end before the steady state begins: raise --steps.")
    first_step, start = watch.steady_from
    return {
        "steps_per_second": (model.num_timesteps - first_step) / (end - start),
        "env_steps": model.num_timesteps,
        # For PPO the peers count epochs; one update here is one rollout's worth.
        "updates": model._n_updates // workload.settings.get("n_epochs", 1),
        "first_step_at": watch.first_step_at,
    }


def solved(library: str, task: Task, seed: int, steps: int) -> dict[str, Any]:
    model = build(library, task, seed)
    judge = StopWhenSolved(task, seed)
    model.learn(steps, judge)
    return {"solved_at_step": judge.solved_at_step, "env_steps": model.num_timesteps}


def defaults(library: str, case: Training, seed: int, steps: int) -> dict[str, Any]:
    model = build(library, case, seed).learn(steps)
    returns = play(model, evaluation_env(case, seed), workloads.SCORE_EPISODES)
    return {"returns": returns, "env_steps": model.num_timesteps}


def curve(library: str, case: Training, seed: int, steps: int) -> dict[str, Any]:
    start = time.perf_counter()
    model = build(library, case, seed).learn(steps, watch := Curve(case, seed, steps))
    seconds = time.perf_counter() - start
    returns = play(model, evaluation_env(case, seed), workloads.SCORE_EPISODES)
    return {"returns": returns, "env_steps": model.num_timesteps, "seconds": seconds, "curve": watch.points}


def main() -> None:
    modes: dict[str, tuple[Any, dict[str, Any]]] = {
        "speed": (speed, workloads.SPEED),
        "solved": (solved, workloads.SOLVED | workloads.RACE),
        "defaults": (defaults, workloads.DEFAULTS),
        "curve": (curve, workloads.CURVES),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=MODULES)
    parser.add_argument("mode", choices=modes)
    parser.add_argument("name", help="a workload, task or case from benchmarks/workloads.py")
    parser.add_argument("--seed", type=int, default=workloads.FIRST_SEED)
    parser.add_argument("--steps", type=int, help="default: the workload's")
    parser.add_argument("--threads", type=int, default=1, help="torch threads")
    args = parser.parse_args()
    run, trainings = modes[args.mode]
    if args.name not in trainings:
        parser.error(f"{args.mode} runs one of: {', '.join(trainings)}")

    torch.set_num_threads(args.threads)
    training = trainings[args.name]
    result = run(args.library, training, args.seed, args.steps or training.steps)
    version = importlib.import_module(MODULES[args.library]).__version__
    print(json.dumps({**result, "threads": args.threads, "version": version}))


if __name__ == "__main__":
    main()
