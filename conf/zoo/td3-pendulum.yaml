# TD3 on Pendulum, for its final score.
steps: 20_000
model:
  class_path: TD3
  init_args:
    lr: 2e-3
    lr_schedule: linear
    gamma: 0.98
    tau: 0.01
    batch_size: 128
    hidden: [128, 128]
    compile: true
data:
  env: Pendulum-v1
  rollout_steps: 10
  warmup_steps: 1000
  buffer_size: 100_000
