# A distance network learns the maze from random play. Needs the minigrid extra.
steps: 400_000
model:
  class_path: Distance
  init_args:
    updates_per_step: 0.01
    buffer_size: 400_000
data:
  env: LightningRL/Rooms-v0
  env_kwargs:
    random_start: true
    max_steps: 12_500  # In short episodes, many pairs that are far in time are still near in space.
  wrappers: [lightning_rl.envs.wrappers.MiniGridSymbols]
  num_envs: 32
  rollout_steps: 128
eval:
  every: 0
