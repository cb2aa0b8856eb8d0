# PPO on Acrobot, for its final score.
steps: 399_360
model:
  class_path: PPO
  init_args:
    lr: 3e-3
    lr_schedule: linear
    gamma: 0.99
    epochs: 8
    batch_size: 256
    entropy_coef: 0.002
    gae_lambda: 0.9
    normalize_observations: false  # Its inputs are on one scale already.
    compile: true
data:
  env: Acrobot-v1
  num_envs: 16
  rollout_steps: 128
