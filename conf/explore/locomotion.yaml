# A locomotion network learns the maze from random play. Needs the minigrid extra.
steps: 200_000
model:
  class_path: Locomotion
  init_args:
    lr: 2e-3
    batch_size: 256
    hidden: [128, 128]
    updates_per_step: 0.04
    buffer_size: 200_000
data:
  env: LightningRL/Rooms-v0
  env_kwargs:
    random_start: true
    max_steps: 200
  wrappers: [lightning_rl.envs.wrappers.MiniGridSymbols]
  num_envs: 32
  rollout_steps: 128
eval:
  every: 0
