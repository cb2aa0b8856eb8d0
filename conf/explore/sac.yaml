# A bonus leads SAC up MountainCarContinuous. Without one it learns to stand still.
steps: 40_000
model:
  class_path: SAC
  init_args:
    lr: 2e-3
    tau: 0.02
    n_step: 5
    batch_size: 64
    temperature: 0.05
    hidden: [64, 64]
    normalize_observations: true
data:
  env: MountainCarContinuous-v0
  num_envs: 4
  rollout_steps: 8
  warmup_steps: 1000
ratio:
  updates_per_step: 0.125
eval:
  episodes: 5
solved:
  at: 90
explore:
  bonus: rnd
  scale: 1
