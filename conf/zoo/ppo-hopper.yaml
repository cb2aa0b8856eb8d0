# PPO on Hopper, for its final score. Needs the mujoco extra.
steps: 999_424
model:
  class_path: PPO
  init_args:
    lr: 6e-4
    lr_schedule: linear
    epochs: 10
    batch_size: 256
    log_std_init: -0.5
    compile: true
data:
  env: Hopper-v5
  num_envs: 16
  rollout_steps: 128
eval:
  episodes: 5
