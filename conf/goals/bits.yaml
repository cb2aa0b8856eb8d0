# DQN matches 15 bits to a goal, learning from the goals that it happened to reach.
steps: 12_000
model:
  class_path: DQN
  init_args:
    lr: 2e-3
    gamma: 0.9
    n_step: 1
    batch_size: 128
    target_every: 50
    epsilon_end: 0.1
    hidden: [256]
data:
  env: LightningRL/BitFlip-v0
  num_envs: 8
  rollout_steps: 4
eval:
  episodes: 100
goals:
  relabel: future
