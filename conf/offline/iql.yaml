# IQL on the data of offline/bc.
steps: 10_000
model:
  class_path: IQL
  init_args:
    lr: 3e-3
    gamma: 0.98
    tau: 0.02
    expectile: 0.8
    inverse_temperature: 0.5
    lr_schedule: cosine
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
