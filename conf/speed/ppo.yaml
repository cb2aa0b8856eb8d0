# The benchmark's PPO workload.
steps: 65_536
model:
  class_path: PPO
  init_args:
    epochs: 4
    batch_size: 256
    hidden: [64, 64]
    activation: tanh
    normalize_observations: false  # As in the peers.
    normalize_rewards: false
    compile: true
data:
  env: CartPole-v1
  num_envs: 8
  rollout_steps: 128
eval:
  every: 0
