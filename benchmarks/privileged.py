"""A privileged critic and a distilled student, against plain PPO at equal steps on a partly observed task."""

import argparse
from pathlib import Path

import torch

import lightning_rl
from benchmarks import launch, report, trials
from benchmarks.servos import score

STEPS, TEACHERS_SHARE = 600_000, 0.8
COMMON = ["--data.num_envs", 256, "--model.hidden", "[64,64]", "--eval.every", 0]
PPO = ["--config", "ppo/batched", *COMMON]
STUDENT = ["--model", "Distillation", "--data.env", "lightning_rl.envs.builtin.servos:Servos", *COMMON]
MEMORY = ["--model.recurrent", "true"]


def scored(run_dir: Path, seed: int) -> trials.Result:
    policy = lightning_rl.load_policy(run_dir, "last")
    state: dict[str, torch.Tensor] = {}

    def act(obs: dict[str, torch.Tensor]) -> torch.Tensor:
        nonlocal state
        count = len(obs["policy"])
        first = torch.full((count,), not state)  # Only each copy's first episode counts.
        action, state = policy(dict(obs.items()), state or policy.initial_state(count), first)
        return action[0]

    return {"returns": [score(act, seed)]}  # type: ignore[arg-type]


def ppo(flags: list[object], seed: int, run_dir: Path) -> trials.Result:
    trials.train([*PPO, *flags, "--steps", STEPS], seed, run_dir)
    return scored(run_dir, seed)


def distilled(flags: list[object], seed: int, run_dir: Path) -> trials.Result:
    """The teacher's steps count against the budget."""
    teacher, steps = run_dir / "teacher", int(TEACHERS_SHARE * STEPS)
    taught = trials.train([*PPO, "--model.actor_obs", "[critic]", "--steps", steps], seed, teacher)["step"]
    flags = [*STUDENT, *flags, "--model.teacher", teacher, "--steps", STEPS - taught]
    trials.train(flags, seed, run_dir / "student")
    return scored(run_dir / "student", seed)


VARIANTS = {
    "plain PPO": (ppo, ["--model.critic_obs", "[policy]"]),
    "a privileged critic": (ppo, []),
    "a distilled student": (distilled, MEMORY),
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
