# SAC swings up a pendulum.
steps: 20_000
model:
  class_path: SAC
  init_args:
    lr: 3e-3
    gamma: 0.98
    tau: 0.02
    n_step: 3
    batch_size: 128
    temperature: 0.2
    hidden: [64, 64]
data:
  env: Pendulum-v1
  rollout_steps: 10
  warmup_steps: 500
  buffer_size: 100_000
eval:
  every: 500
  episodes: 20
solved:
  at: -200
  by: evaluation
