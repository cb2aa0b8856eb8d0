# PPO on Hopper, for its final score. Needs the mujoco extra.
steps: 499_712
model:
  class_path: PPO
  init_args:
    lr: 1e-3
    lr_schedule: linear
    gamma: 0.995
    epochs: 10
    batch_size: 256
    log_std_init: -0.7
    compile: true
data:
  env: Hopper-v5
  num_envs: 16
  rollout_steps: 128
eval:
  episodes: 5
