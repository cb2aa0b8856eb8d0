# PPO fetches a key and opens a door in MiniGrid. Needs the minigrid extra.
steps: 200_000
model:
  class_path: PPO
  init_args:
    lr: 1e-3
    epochs: 4
    batch_size: 256
    entropy_coef: 0.01
data:
  env: MiniGrid-DoorKey-5x5-v0
  wrappers: [lightning_rl.envs.wrappers.MiniGridSymbols]
  num_envs: 8
  rollout_steps: 128
eval:
  deterministic: false  # With a partial view, a deterministic policy can walk in circles.
solved:
  at: 0.9
