# SAC with the paper's settings for MuJoCo, but on a later version of the task. Needs the mujoco extra.
steps: 1e6
model:
  class_path: SAC
data:
  env: HalfCheetah-v5
  warmup_steps: 10_000
eval:
  every: 25_000
