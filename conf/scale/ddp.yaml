# PPO on CartPole, with two learner ranks. Environments and batches are per rank.
steps: 200_000
model:
  class_path: PPO
  init_args:
    lr: 2e-3
    gae_lambda: 0.9
    epochs: 8
    batch_size: 128
data:
  env: CartPole-v1
  num_envs: 4
  rollout_steps: 64
eval:
  every: 4096
solved:
  at: 475
trainer:
  devices: 2
