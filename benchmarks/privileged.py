"""A privileged critic and a distilled student, against plain PPO at equal steps on a partly observed task."""

import argparse
from pathlib import Path
from typing import Any

import gymnasium as gym
from gymnasium.wrappers import TransformObservation

from benchmarks import launch, report, trials

STEPS, TEACHERS_SHARE = 80_000, 0.75
ENV = "benchmarks.privileged:hidden_speed"
COMMON = ["--data.env", ENV, "--eval.every", 0]
PPO = ["--config", "ppo/pendulum", "--solved.at", "null", *COMMON]
#: Whatever does not see the speed sees the last two angles, from which it can be told.
PARTLY = ["--model.actor_obs", "[angle]", "--model.frame_stack", 2]
STUDENT = "--model.lr 0.01 --model.lr_schedule linear --model.epochs 40 --model.batch_size 256 "
STUDENT += "--data.num_envs 16 --data.rollout_steps 128"


def hidden_speed() -> gym.Env:
    """Gymnasium's Pendulum, with its angle and its speed under keys of their own."""
    parts: dict[str, gym.Space] = {"angle": gym.spaces.Box(-1, 1, (2,)), "speed": gym.spaces.Box(-8, 8, (1,))}
    return TransformObservation(
        gym.make("Pendulum-v1"), lambda x: {"angle": x[:2], "speed": x[2:]}, gym.spaces.Dict(parts)
    )


def ppo(critic_obs: str, seed: int, run_dir: Path) -> trials.Result:
    flags = [*PPO, *PARTLY, "--model.critic_obs", critic_obs, "--steps", STEPS]
    return trials.train_and_score(flags, ENV, seed, run_dir)


def distilled(seed: int, run_dir: Path) -> trials.Result:
    """The teacher's steps count against the budget."""
    teacher = run_dir / "teacher"
    taught = trials.train([*PPO, "--steps", int(TEACHERS_SHARE * STEPS)], seed, teacher)["step"]
    student = ["--model", "Distillation", "--model.teacher", teacher, *STUDENT.split(), *COMMON, *PARTLY]
    return trials.train_and_score([*student, "--steps", STEPS - taught], ENV, seed, run_dir / "student")


VARIANTS: dict[str, tuple[Any, ...]] = {
    "plain PPO": (ppo, "[angle]"),
    "a privileged critic": (ppo, "[angle,speed]"),
    "a distilled student": (distilled,),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    trials.add_arguments(parser, launch.WORK / "privileged")
    trials.add_seed_arguments(parser)
    plan = trials.Plan(args := parser.parse_args())
    runs = {name: plan.add(f"{name}/", trials.seeds(args), *trial) for name, trial in VARIANTS.items()}
    trials.exit_on_failures(plan.run())
    scores = {name: [trials.kept(run.path)["score"] for run in seeds] for name, seeds in runs.items()}
    rows = [{"Agent": name, "Return": report.mean_and_each(each, ".1f")} for name, each in scores.items()]
    report.publish("privileged", rows, scores, [f"After {STEPS:,} steps: the mean, then each seed."])


if __name__ == "__main__":
    main()
