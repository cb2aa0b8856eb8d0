"""The field's own benchmarks: what each case runs, and the figure that it is held against."""

from typing import NamedTuple

from benchmarks.workloads import FIRST_SEED


class Case(NamedTuple):
    #: Cases of one task share a plot.
    task: str
    label: str
    #: Of `run.py`; or the arguments of `benchmarks.peers`, which begin with a library's name.
    line: str
    #: A published score or our own aim, and whose it is.
    target: tuple[float, str] | None = None
    #: What `evaluate` and the curves call the score.
    metric: str = "return"
    seeds: int = 3
    first_seed: int = FIRST_SEED

    @property
    def is_peer(self) -> bool:
        return not self.line.startswith("--")


CHEETAH, ROOMS = "HalfCheetah-v4", "MiniGrid-MultiRoom-N4-S5-v1"
SHORT = "--steps 50_000 --eval.every 2500 --eval.episodes 5"
#: More than the published SAC gets from twice the steps.
AIM = (6300, "aim")
POLE = Case("CartPole-v1", "DQN", "--config zoo/dqn-cartpole", (500, "RL Zoo"), seeds=5, first_seed=401)
BALANCE = Case("cartpole-balance", "DreamerV3, cpu", "--config dreamer/balance", (490, "published"))

CASES = {
    "sac-cheetah": Case(
        CHEETAH,
        "SAC",
        f"--config sac/mujoco --data.env {CHEETAH} --steps 100_000 --eval.every 5000 --eval.episodes 5",
        (6156, "published"),
    ),
    "sbx-sac-cheetah": Case(CHEETAH, "SBX's SAC", "sbx curve sac-cheetah"),
    "flashsac-cheetah": Case(CHEETAH, "FlashSAC", f"--config flashsac/mujoco {SHORT}", AIM),
    "crossq-cheetah": Case(CHEETAH, "CrossQ", f"--config crossq/mujoco {SHORT}", (6345, "published")),
    "tqc-cheetah": Case(CHEETAH, "TQC", f"--config tqc/mujoco {SHORT}"),
    "ppo-cheetah": Case(f"{CHEETAH}, long", "PPO", "--config zoo/ppo-mujoco", (5819, "RL Zoo")),
    "ppo-walker": Case(
        "Walker2d-v4", "PPO", "--config zoo/ppo-mujoco --data.env Walker2d-v4", (3479, "RL Zoo")
    ),
    "pqn-breakout": Case("MinAtar Breakout", "PQN", "--config pqn/minatar"),
    "sb3-dqn-breakout": Case("MinAtar Breakout", "Stable-Baselines3's DQN", "sb3 curve dqn-breakout"),
    "goals-maze": Case(
        "PointMaze_UMaze-v3", "SAC, hindsight", "--config goals/pointmaze", (0.9, "aim"), "success_rate"
    ),
    "plain-maze": Case(
        "PointMaze_UMaze-v3", "SAC", "--config goals/pointmaze --goals.relabel null", metric="success_rate"
    ),
    "dqn-cartpole": POLE._replace(label="DQN, normalised", line=f"{POLE.line} --model.layer_norm true"),
    "plain-dqn-cartpole": POLE,
    "episodic-rooms": Case(ROOMS, "PPO, episodic curiosity", "--config explore/minigrid"),
    "plain-rooms": Case(ROOMS, "PPO", "--config explore/minigrid --explore.bonus null"),
    **{
        f"sac-{task}": Case(
            task,
            "SAC, normalised",
            f"--config sac/dmc --data.env shimmy:dm_control/{task}-v0",
            (score, "published"),
        )
        for task, score in {"cartpole-swingup": 861, "walker-walk": 708, "cheetah-run": 310}.items()
    },
    "dreamer-balance": BALANCE,
    # That size's own rate and warm-up are for a million steps, and long sequences would leave few updates.
    "dreamer-1m-balance": BALANCE._replace(
        label="DreamerV3, 1m",
        line=f"{BALANCE.line} --model.size 1m --model.lr 1e-3 --model.lr_warmup 20 --model.length 16",
        first_seed=301,
    ),
}
