# TQC for MuJoCo on a CPU. The paper has five critics of 512-512-512. Needs the mujoco extra.
steps: 1e6
model:
  class_path: TQC
  init_args:
    lr: 1e-3
data:
  env: HalfCheetah-v4
  warmup_steps: 5000
eval:
  every: 5000
  episodes: 5
