# TQC for MuJoCo on a CPU. Needs the mujoco extra.
# It has two critics of 256-256 where the paper has five of 512-512-512, and a learning rate of 1e-3 for its
# 3e-4.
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
