# PQN balances a pole.
steps: 300_000
model:
  class_path: PQN
  init_args:
    lr: 1e-3
data:
  env: CartPole-v1
eval:
  every: 5120
solved:
  at: 475
  by: evaluation
