# PPO on a weak mountain car, whose engine starts strong and is annealed to its own.
steps: 300_000
model:
  class_path: PPO
  init_args:
    lr: 1e-3
    epochs: 4
    batch_size: 256
    entropy_coef: 0.01
    compile: true
data:
  env: MountainCar-v0
  num_envs: 16
  rollout_steps: 64
eval:
  every: 10_240
  episodes: 20
solved:
  at: -150
  by: evaluation
schedule:
  start: {force: 4}
  fraction: 0.5
