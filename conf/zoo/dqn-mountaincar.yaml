# DQN on MountainCar, for its final score.
steps: 120_000
model:
  class_path: DQN
  init_args:
    lr: 2e-3
    lr_schedule: linear
    gamma: 0.99
    batch_size: 128
    n_step: 3
    target_every: 50
    epsilon_fraction: 0.2
    normalize_observations: true
    compile: true
data:
  env: MountainCar-v0
  num_envs: 4
  rollout_steps: 16
  buffer_size: 40_000
