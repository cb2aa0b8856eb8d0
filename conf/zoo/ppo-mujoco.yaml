# PPO on HalfCheetah, or on Walker2d with --data.env, for its final score. Needs the mujoco extra.
steps: 999_424
model:
  class_path: PPO
  init_args:
    lr: 6e-4
    lr_schedule: linear
    epochs: 10
    batch_size: 256
    log_std_init: -1.0
data:
  env: HalfCheetah-v4
  num_envs: 16
  rollout_steps: 128
eval:
  every: 50_000
  episodes: 5
