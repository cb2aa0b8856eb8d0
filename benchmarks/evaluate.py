"""Score a run's last checkpoint on fresh episodes, and print their returns as one JSON line."""

import argparse
import json
from pathlib import Path

import torch

import lightning_rl
from benchmarks.workloads import EVALUATION_SEED_OFFSET, FIRST_SEED, SCORE_EPISODES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run_dir", type=Path)
    parser.add_argument("env")
    parser.add_argument("--seed", type=int, default=FIRST_SEED, help="the run's training seed")
    args = parser.parse_args()

    torch.set_num_threads(1)
    # Never the best checkpoint: picking it would flatter us against the peers' final policies.
    policy = lightning_rl.load_policy(args.run_dir / "checkpoints" / "last.ckpt")
    seed = EVALUATION_SEED_OFFSET + args.seed * SCORE_EPISODES
    episodes = lightning_rl.evaluate_policy(policy, args.env, episodes=SCORE_EPISODES, seed=seed)
    print(json.dumps({"returns": [float(episode.total_reward) for episode in episodes]}))


if __name__ == "__main__":
    main()
