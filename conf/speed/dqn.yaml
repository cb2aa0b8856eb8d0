# The benchmark's DQN workload.
steps: 6144
model:
  class_path: DQN
  init_args:
    lr: 2.3e-3
    batch_size: 64
    n_step: 1
    double: false
    dueling: false
    target_every: 128
    epsilon_end: 0.04
    epsilon_fraction: 0.16
    hidden: [256, 256]
    compile: true
data:
  env: CartPole-v1
  num_envs: 1
  rollout_steps: 256
  warmup_steps: 1024
  buffer_size: 100_000
ratio:
  updates_per_step: 0.5
eval:
  every: 0
