# FlashSAC for MuJoCo on a CPU. NOT REPRODUCED at this size. Needs the mujoco extra.
# Its authors have an actor of 128 and critics of 256, batches of 512, a learning rate of 3e-4 and 10,000
# steps of warm-up.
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
