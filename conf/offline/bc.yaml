# Behaviour cloning on mixed-quality Pendulum data, which it records on first use.
steps: 10_000
model:
  class_path: BC
  init_args:
    lr: 1e-3
    lr_schedule: linear
    hidden: [128, 128]
data:
  env: Pendulum-v1
  dataset:
    episodes: 100
    policies:  # Half each.
      - {policy: random, sticky: 0.5}
      - {policy: lightning_rl.envs.controllers:swing_up, noise: 0.3}
eval:
  every: 1000
  episodes: 20
