# DreamerV3 balances a pole, with the size for CPUs.
steps: 30_000
model:
  class_path: DreamerV3
  init_args:
    compile: true
data:
  env: CartPole-v1
ratio:
  replayed_per_step: 32
eval:
  every: 1000
solved:
  at: 400
  by: evaluation
