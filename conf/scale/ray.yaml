# PPO on CartPole, with two runners on a private Ray instance. Needs the ray extra.
steps: 200_000
model:
  class_path: PPO
  init_args:
    lr: 2e-3
    gae_lambda: 0.9
    epochs: 8
    batch_size: 256
data:
  env: CartPole-v1
  num_envs: 8
  rollout_steps: 64
runners:
  count: 2
  max_lag: 1
  engine: ray
eval:
  every: 4096
solved:
  at: 475
