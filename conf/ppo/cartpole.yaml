# PPO balances a pole; the default, solved in seconds.
steps: 100_000
model:
  class_path: PPO
  init_args:
    lr: 2e-3
    gamma: 0.99
    gae_lambda: 0.9
    epochs: 8
    batch_size: 256
data:
  env: CartPole-v1
  num_envs: 8
  rollout_steps: 64
eval:
  every: 4096
  video: end
solved:
  at: 475
