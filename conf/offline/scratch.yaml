# offline/finetune with no data set: the same agent from scratch.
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
  warmup_steps: 100
eval:
  every: 100
  episodes: 20
solved:
  at: -200
  by: evaluation
