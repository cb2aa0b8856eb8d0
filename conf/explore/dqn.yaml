# A bonus leads DQN through a lock of 12 digits, in about half the steps that it takes without one.
steps: 50_000
model:
  class_path: DQN
  init_args:
    lr: 2e-3
    gamma: 0.95
    hidden: [64]
    n_step: 1
    target_every: 10
    epsilon_end: 0.1
    epsilon_fraction: 0.04
data:
  env: LightningRL/Lock-v0
  env_kwargs:
    size: 12
  num_envs: 4
  rollout_steps: 8
ratio:
  updates_per_step: 0.125
eval:
  every: 2000
solved:
  at: 1
  by: evaluation
explore:
  bonus: rnd
  scale: 1
  lr: 3e-4
  hidden: [32]
