# AWAC on the data of offline/bc.
steps: 10_000
model:
  class_path: AWAC
  init_args:
    lr: 3e-3
    gamma: 0.98
    tau: 0.02
    beta: 2
    lr_schedule: linear
    hidden: [64, 64]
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
