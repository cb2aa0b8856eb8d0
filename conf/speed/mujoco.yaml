# The benchmark's MuJoCo workload: the sizes of ppo/mujoco. Needs the mujoco extra.
steps: 32_768
model:
  class_path: PPO
  init_args:
    epochs: 10
    batch_size: 256
    hidden: [64, 64]
    compile: true
data:
  env: HalfCheetah-v4
  num_envs: 16
  rollout_steps: 128
eval:
  every: 0
