# DQN on CartPole, for its final score.
steps: 49_920
model:
  class_path: DQN
  init_args:
    lr: 1e-3
    lr_schedule: linear
    batch_size: 128
    n_step: 10
    target_every: 400
    epsilon_end: 0.2
    normalize_observations: true
    compile: true
data:
  env: CartPole-v1
  num_envs: 4
  rollout_steps: 16
  buffer_size: 100_000
