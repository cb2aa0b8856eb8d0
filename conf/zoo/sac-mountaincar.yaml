# SAC on MountainCarContinuous, with the correlated noise that finds the goal.
steps: 30_000
model:
  class_path: SAC
  init_args:
    lr: 2e-3
    lr_schedule: linear
    gamma: 0.9995
    tau: 0.02
    n_step: 8
    batch_size: 128
    temperature: 0.05
    noise_correlation: 0.9
    hidden: [64, 64]
    normalize_observations: true
    compile: true
data:
  env: MountainCarContinuous-v0
  num_envs: 2
  rollout_steps: 10
  warmup_steps: 4000
  buffer_size: 100_000
ratio:
  updates_per_step: 0.5
