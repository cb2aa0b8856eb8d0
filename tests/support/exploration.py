"""Shared by the tests of exploration."""

from tests.support.user_code import NETWORK, QUICK

MAZE = (
    "--data.env LightningRL/Rooms-v0 --data.wrappers [lightning_rl.envs.wrappers.MiniGridSymbols] "
    "--data.env_kwargs '{rooms: 2, max_steps: 45}' --coverage.enabled true --coverage.pictures 0"
)


PPO_IN_MAZE = f"{NETWORK} --model.epochs 1 {QUICK} {MAZE} --data.num_envs 4 --data.rollout_steps 64"
