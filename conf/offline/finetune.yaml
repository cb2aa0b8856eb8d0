# AWAC pretrains on a little random Pendulum play, then goes on online with that data in its replay.
steps: 10_000
model:
  class_path: AWAC
  init_args:
    lr: 3e-3
    gamma: 0.98
    tau: 0.02
    beta: 1
    n_step: 3
    hidden: [64, 64]
data:
  env: Pendulum-v1
  rollout_steps: 10
  prefill:
    episodes: 10
  pretrain_updates: 2_000
eval:
  every: 100
  episodes: 20
solved:
  at: -200
  by: evaluation
