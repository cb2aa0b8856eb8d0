# PPO on CartPole, for its final score.
steps: 99_840
model:
  class_path: PPO
  init_args:
    lr: 1e-3
    lr_schedule: linear
    gamma: 0.99
    gae_lambda: 0.9
    epochs: 8
    batch_size: 256
    normalize_observations: false
    compile: true
data:
  env: CartPole-v1
  num_envs: 8
  rollout_steps: 64
