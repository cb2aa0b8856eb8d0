# DreamerV3 swings up a pendulum, with the size for CPUs.
steps: 30_000
model:
  class_path: DreamerV3
  init_args:
    compile: true
data:
  env: Pendulum-v1
ratio:
  replayed_per_step: 64
eval:
  every: 1000
  episodes: 20
solved:
  at: -250
  by: evaluation
