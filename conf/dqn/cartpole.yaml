# Double, dueling, 3-step DQN balances a pole.
steps: 100_000
model:
  class_path: DQN
  init_args:
    lr: 1e-3
    batch_size: 128
    n_step: 5
    normalize_observations: true
data:
  env: CartPole-v1
  buffer_size: 100_000
eval:
  every: 2000
  episodes: 20
solved:
  at: 475
  by: evaluation  # Random actions hold the training return down.
