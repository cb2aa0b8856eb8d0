# Self-play on Connect Four, judged against a random player. Needs the pettingzoo extra.
steps: 600_000
model:
  class_path: PPO
  init_args:
    lr: 1e-3
    lr_schedule: linear
    gamma: 0.9  # So it takes a win when it can.
    gae_lambda: 0.8
    epochs: 4
    batch_size: 256
    entropy_coef: 0.1
    normalize_advantages: false
    hidden: [256, 256]
    activation: relu
    normalize_observations: false
    normalize_rewards: false
    images: none
data:
  env: pettingzoo.classic.connect_four_v3:env
  num_envs: 64
  rollout_steps: 64
agents:
  self_play: true
  snapshot_every: 60_000
eval:
  every: 100_000
  episodes: 100
