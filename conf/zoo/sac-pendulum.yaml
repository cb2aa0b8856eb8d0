# SAC on Pendulum, for its final score.
steps: 20_000
model:
  class_path: SAC
  init_args:
    lr: 2e-3
    lr_schedule: linear
    gamma: 0.98
    tau: 0.01
    batch_size: 128
    temperature: 0.2
    hidden: [128, 128]
    compile: true
data:
  env: Pendulum-v1
  rollout_steps: 10
  warmup_steps: 500
  buffer_size: 100_000
ratio:
  updates_per_step: 0.75
