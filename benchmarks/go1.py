"""A run of `ppo/go1` against an untrained policy, on the same joystick commands; and its curves."""

import argparse
import statistics

import torch

import lightning_rl
from benchmarks import curves, report
from benchmarks.workloads import EVALUATION_SEED_OFFSET, SCORE_EPISODES
from lightning_rl.envs.source import EnvSource
from lightning_rl.runs.folder import RunFolder

ENV = "Go1JoystickFlatTerrain-v1"
PANELS = {
    "eval/return": "Return as training weighs it",
    "train/log/reward_tracking_lin_vel_mean": "Reward for moving as told, of 4",
    "train/log/reward_tracking_ang_vel_mean": "Reward for turning as told, of 1.5",
}


def returns(policy: lightning_rl.Policy) -> list[float]:
    """Under the task's own reward, where training weighs the joystick more."""
    source = EnvSource(ENV, env_kwargs={"num_threads": 1}, vectorization="envpool")
    played = lightning_rl.evaluate_policy(policy, source, SCORE_EPISODES, EVALUATION_SEED_OFFSET)
    return [episode.total_reward for episode in played]


def with_interval(values: list[float]) -> str:
    return f"{statistics.fmean(values):.1f} ± {1.96 * statistics.stdev(values) / len(values) ** 0.5:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=RunFolder)
    run = parser.parse_args().run
    torch.manual_seed(0)
    trained = lightning_rl.load_policy(run.path, "last")
    played = {
        "untrained": returns(type(trained)(trained.spaces, **trained.options)),
        "trained": returns(trained),
    }
    played["gain"] = [after - before for before, after in zip(*played.values(), strict=True)]
    rows = [{"Policy": name, "Return": with_interval(each)} for name, each in played.items()]
    report.publish("go1", rows, played, [f"The mean of {SCORE_EPISODES} episodes, with a 95% interval."])
    panels = [curves.Panel(curves.read({"ppo/go1": [run]}, x), {"ylabel": y}) for x, y in PANELS.items()]
    curves.draw(panels, report.IMAGES / "go1.png")


if __name__ == "__main__":
    main()
