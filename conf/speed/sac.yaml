# The benchmark's SAC workload.
steps: 2000
model:
  class_path: SAC
  init_args:
    batch_size: 256
    hidden: [256, 256]
    compile: true
data:
  env: Pendulum-v1
  num_envs: 1
  rollout_steps: 1
  warmup_steps: 100
ratio:
  updates_per_step: 1
eval:
  every: 0
