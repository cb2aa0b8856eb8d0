"""Train rsl_rl's PPO on our batched simulator once, in this process, and print the result as one JSON line."""

import argparse
import contextlib
import json
import sys
import time
from importlib import metadata
from typing import Any

import torch
from rsl_rl.runners import OnPolicyRunner

from benchmarks.servos import ROLLOUT_STEPS, score
from lightning_rl.envs.builtin.servos import Servos

UNTIMED_ROUNDS = 3


def settings(compiled: bool) -> dict[str, Any]:
    """Those of `speed/batched`, which are rsl_rl's defaults but for the entropy's weight."""
    network = {"class_name": "MLPModel", "hidden_dims": [64, 64], "obs_normalization": True}
    return {
        "num_steps_per_env": ROLLOUT_STEPS,
        "save_interval": 10**9,
        "obs_groups": {"actor": ["policy"], "critic": ["critic"]},
        "algorithm": {"class_name": "PPO", "entropy_coef": 0.005},
        "actor": network | {"distribution_cfg": {"class_name": "GaussianDistribution"}},
        "critic": dict(network),
        "torch_compile_mode": "default" if compiled else None,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("seed", "rounds", "copies", "threads"):
        parser.add_argument(f"--{name}", type=int, required=True)
    parser.add_argument("--score-every", type=int, default=0, help="in rounds")
    parser.add_argument("--compile", action="store_true")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    torch.manual_seed(args.seed)
    ends, curve, steps = list[float](), list[tuple[int, float]](), args.copies * ROLLOUT_STEPS

    def after_round(runner: OnPolicyRunner, *_: object) -> None:
        ends.append(time.perf_counter())
        if args.score_every and len(ends) % args.score_every == 0:
            curve.append((len(ends) * steps, score(runner.alg.get_policy(), args.seed)))

    # With no folder it logs nothing, not even returns, which only spares it work.
    with contextlib.redirect_stdout(sys.stderr):
        runner = OnPolicyRunner(Servos(args.copies), settings(args.compile))
        runner.iteration_callbacks.append(after_round)
        runner.learn(args.rounds, init_at_random_ep_len=True)
    rate = (len(ends) - UNTIMED_ROUNDS) * steps / (ends[-1] - ends[UNTIMED_ROUNDS - 1])
    print(json.dumps({"steps_per_second": rate, "curve": curve, "version": metadata.version("rsl-rl-lib")}))


if __name__ == "__main__":
    main()
