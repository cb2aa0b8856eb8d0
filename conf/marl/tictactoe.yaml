# Self-play on tic-tac-toe, judged against a random player and an exact one. Needs the pettingzoo extra.
steps: 600_000
model:
  class_path: PPO
  init_args:
    lr: 2e-3
    lr_schedule: linear
    gamma: 1.0
    gae_lambda: 0.3
    epochs: 4
    batch_size: 256
    # Against advantages in the game's own units, this keeps every opening in play, so all get an answer.
    entropy_coef: 0.15
    normalize_advantages: false
    hidden: [128, 128]
    activation: relu
    normalize_observations: false
    normalize_rewards: false
data:
  env: pettingzoo.classic.tictactoe_v3:env
  num_envs: 128
  rollout_steps: 32
agents:
  self_play: true
  opponents: [random, {function: "lightning_rl.envs.controllers:minimax"}]
eval:
  episodes: 200
