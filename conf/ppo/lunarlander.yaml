# PPO lands a spacecraft. Needs the box2d extra.
steps: 500_000
model:
  class_path: PPO
  init_args:
    lr: 3e-3
    gamma: 0.998
    gae_lambda: 0.93
    epochs: 10
    batch_size: 256
    entropy_coef: 0.005
data:
  env: LunarLander-v3
  num_envs: 16
  rollout_steps: 64
eval:
  every: 16_384
  episodes: 20
solved:
  at: 200
