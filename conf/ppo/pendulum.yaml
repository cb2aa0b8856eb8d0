# PPO swings up a pendulum.
steps: 200_000
model:
  class_path: PPO
  init_args:
    lr: 1e-3
    gamma: 0.9
    batch_size: 128
data:
  env: Pendulum-v1
  num_envs: 8
  rollout_steps: 256
eval:
  every: 10_000
  episodes: 20
solved:
  at: -200
