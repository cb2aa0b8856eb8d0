# MAPPO on the particle world's three agents, which must cover three landmarks. Needs the pettingzoo extra.
steps: 300_000
model:
  class_path: PPO
  init_args:
    lr: 2e-3
    lr_schedule: linear
    gamma: 0.9
    gae_lambda: 0.7
    epochs: 6
    batch_size: 512
    entropy_coef: 0.01
    hidden: [128, 128]
    activation: relu
data:
  env: mpe2.simple_spread_v4:parallel_env
  num_envs: 40
  rollout_steps: 25
agents:
  central_critic: true
eval:
  every: 20_000
  episodes: 40
