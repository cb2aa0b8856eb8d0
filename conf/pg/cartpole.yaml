# Policy gradient with a baseline balances a pole, learning from whole episodes.
steps: 300_000
model:
  class_path: PolicyGradient
  init_args:
    lr: 5e-3
data:
  env: CartPole-v1
  num_envs: 1
  rollout_episodes: 4
eval:
  every: 10_000
solved:
  at: 475
