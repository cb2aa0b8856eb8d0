# PPO with settings for MuJoCo; change the task with --data.env. Needs the mujoco extra.
steps: 1e6
model:
  class_path: PPO
  init_args:
    lr: 6e-4
    lr_schedule: linear
    gamma: 0.99
    epochs: 10
    batch_size: 256
    log_std_init: -0.7
data:
  env: Hopper-v5
  num_envs: 16
  rollout_steps: 128
eval:
  episodes: 5
