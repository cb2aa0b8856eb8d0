# FlashSAC for MuJoCo on a CPU. Needs the mujoco extra.
steps: 1e6
model:
  class_path: FlashSAC
  init_args:
    lr: 1e-3
    width: 64
    critic_width: 64
    batch_size: 256
data:
  env: HalfCheetah-v4
  warmup_steps: 2000
eval:
  every: 5000
  episodes: 5
