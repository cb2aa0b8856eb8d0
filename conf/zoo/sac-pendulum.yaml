# SAC on Pendulum, for its final score.
steps: 15_000
model:
  class_path: SAC
  init_args:
    lr: 3e-3
    lr_schedule: linear
    gamma: 0.99
    tau: 0.02
    n_step: 3
    batch_size: 128
    temperature: 0.2
    hidden: [64, 64]
    compile: true
data:
  env: Pendulum-v1
  rollout_steps: 10
  warmup_steps: 500
  buffer_size: 100_000
