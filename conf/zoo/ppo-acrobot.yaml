# PPO on Acrobot, for its final score.
steps: 294_912
model:
  class_path: PPO
  init_args:
    lr: 2e-3
    lr_schedule: linear
    gamma: 0.99
    epochs: 8
    batch_size: 256
    entropy_coef: 0.01
    compile: true
data:
  env: Acrobot-v1
  num_envs: 16
  rollout_steps: 128
